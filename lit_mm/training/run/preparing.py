"""Build a run's data and its LightningModule, and find the user's mistakes before anything trains."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch

from lit_mm import migrations
from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError, LitMMWarning, located, warn
from lit_mm.models.detector import PARTS, Detector
from lit_mm.models.recipes import Recipe, fit_vocabulary, opened, processor_of, recipe_of
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.hyperparameters import storable
from lit_mm.pipeline.overlap import refuse_large_overlap
from lit_mm.pipeline.pipeline import state_for_images
from lit_mm.sources.parsing.tables import fold
from lit_mm.sources.splits import ALL, split_name
from lit_mm.training.checkpoint.bases import at_stored_base
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.checkpoint.saving import Direction, direction_of
from lit_mm.training.checkpoint.stored_weights import load_weights
from lit_mm.training.config.resolving import no_entry
from lit_mm.training.config.settings import STAGE_OF_MODE, Keywords, Settings
from lit_mm.training.detector_module import DetectorModule
from lit_mm.training.losses.dpo import has_pairs
from lit_mm.training.module import VisionLanguageModule
from lit_mm.training.run.trainer import check_options
from lit_mm.training.speed.placement import freeze_unless_training

_UNSHARDABLE = ("adafactor", "torch.optim.Adafactor")


def data_arguments(settings: Settings, recipe: Recipe) -> Keywords:
    values = {"run_dir": settings.run_dir, **settings.data}
    if isinstance(recipe, Detector):
        return recipe.with_its_task(values)
    return {**values, "processor": values.get("processor") or (lambda: processor_of(recipe))}


def check(settings: Settings) -> None:
    """Build the indexes and find the user's mistakes once, before there are ranks to repeat each message."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)
        check_options(settings)
        data = prepared_data(settings, checked_model(settings)[0])
        watched_direction(settings, data)


def checked_model(settings: Settings) -> tuple[Recipe, Tuning]:
    """How the model is built and trained. Beside a checkpoint, the recipe leads to the very base that it had."""
    model = settings.model
    if origin := settings.origin:
        with located(origin.path):
            model = at_stored_base(model, origin)
    recipe, tuning = recipe_of(model)
    if settings.trains:
        tuning.check(*settings.optimization)
    return recipe, tuning


def prepared_data(settings: Settings, recipe: Recipe) -> MultimodalDataModule:
    """The DataModule, with the shots of `ckpt`. Weights that are only scored see images as they did in training."""
    data, origin = MultimodalDataModule(**data_arguments(settings, recipe)), settings.origin
    if origin and settings.ckpt:
        data.load_state_dict({**origin.loader_state, "stream": None})
    elif origin and not settings.trains:
        data.load_state_dict(state_for_images(origin.loader_state))
    data.prepare_data()
    if not data.names(stage := STAGE_OF_MODE[settings.mode]) and not settings.trains:
        raise no_entry(settings.mode, stage)
    if settings.trains:
        refuse_large_overlap(data.pipeline.datasets)
    if origin and settings.ckpt:
        _check_tokens(settings, origin, data)
    if origin and stage in ("val", "test"):
        _warn_of_trained_data(data, stage, origin)
    if origin and data.fewshot:
        _check_novel_is_new(settings, origin, data.fewshot.novel)
    return data


def _warn_of_trained_data(data: MultimodalDataModule, stage: str, origin: Checkpoint) -> None:
    """For paths that replace the checkpoint's entries, and with them its `holdout` and its splits."""
    trained = [entry for entry in origin.data["train"].values() if entry]
    for dataset in data.pipeline.datasets[stage].values():
        given = storable({stage: {"entry": dataset.config}})[stage]["entry"]
        splits = [entry.get("split") for entry in trained if entry.get("path") == given["path"]]
        # An entry that named no split trained on its train split, unless it was of an earlier version.
        default = ALL if migrations.loader_state(origin.loader_state)["entry_defaults"] else "train"
        kinds = {split_name(split or default) or split or default for split in splits}
        own = given.get("split", ALL)
        if kinds and not dataset.from_train_entry and (own == ALL or kinds & {ALL, split_name(own) or own}):
            warn(
                f"{dataset.label} reads data that {origin.path} was trained on, so its scores may flatter the "
                "model. To score the run's own val or test entries, give ckpt= without a path."
            )


def _check_novel_is_new(settings: Settings, origin: Checkpoint, novel: Iterable[str]) -> None:
    if settings.ckpt and (origin.data["fewshot"] or {}).get("phase") == "novel":
        return  # The novel phase itself goes on.
    folded = set(map(fold, novel))
    if leaked := [name for name in origin.trained_categories if fold(name) in folded]:
        raise ConfigError(
            f"{origin.path} has trained on {', '.join(leaked)}, which this run calls novel. "
            "Train a base phase with the same split."
        )


def _check_tokens(settings: Settings, origin: Checkpoint, data: MultimodalDataModule) -> None:
    """Weights may be scored in another form than they have learnt, if that needs no other embeddings."""
    form = {key: origin.data[key] for key in ("template", "codec", "processor")}
    if not (changed := [f"data.{key}" for key, value in form.items() if value != settings.data.get(key)]):
        return
    recipe = checked_model(settings)[0]  # A new one, as a form adds its tokens to the recipe's tokenizer.
    as_trained = data_arguments(replace(settings, data=settings.data | form), recipe)
    if MultimodalDataModule(**as_trained).tokenizer.get_vocab() != data.tokenizer.get_vocab():
        raise ConfigError(
            f"with this {' and '.join(changed)} the model would have other tokens than {settings.ckpt} has learnt. "
            "Remove the setting, or train them with init_from."
        )


def watched_direction(settings: Settings, data: MultimodalDataModule) -> Direction | None:
    """Only training with a val entry watches `checkpoint.monitor`."""
    if not settings.trains:
        return None
    monitor = settings.checkpoint.monitor
    if data.names("val"):
        return direction_of(monitor, data)
    asked = {"early_stopping": settings.early_stopping, "validate_first": settings.validate_first}
    if idle := [key for key, value in {**asked, "checkpoint.monitor": monitor != "val/loss"}.items() if value]:
        warn(f"without a val entry, {' and '.join(idle)} can have no effect. Add one, or give a train entry `holdout`.")
    return None


def build_module(
    settings: Settings, recipe: Recipe, tuning: Tuning, data: MultimodalDataModule
) -> VisionLanguageModule:
    """The run's LightningModule, with the weights that it starts from."""
    optimizer, schedule = settings.optimization
    if settings.trains and settings.is_sharded and optimizer.name in _UNSHARDABLE:
        raise ConfigError("torch's Adafactor cannot update sharded weights. Use optimizer=adamw, or trainer=ddp.")
    if settings.trains and not has_pairs(data.pipeline):
        _warn_of_dpo_settings(tuning)
    torch.manual_seed(settings.seed)

    def start(placed: torch.nn.Module) -> None:
        if settings.origin and not settings.lightning_ckpt:
            with located(settings.origin.path):
                load_weights(placed, settings.origin, None if isinstance(recipe, Detector) else data.tokenizer)

    module: VisionLanguageModule
    if isinstance(recipe, Detector):
        if settings.is_sharded:
            raise ConfigError("trainer=fsdp shards language models. Use trainer=ddp for a detector.")
        model = recipe.build(_classes(settings, data))
        module = DetectorModule(recipe, model, tuning, PARTS, optimizer, schedule, start=start)
    else:
        parts = data.pipeline.chat_format.family.weight_parts
        model = fit_vocabulary(opened(recipe) if tuning.dtype else recipe.build(), data.tokenizer)
        module = VisionLanguageModule(model, tuning, parts, optimizer, schedule, start=start)
    freeze_unless_training(module.model, settings)
    if settings.trains and module.features.cache is not None:
        module.features.cache.check_training()  # Now, and not after a first validation.
    return module


def _classes(settings: Settings, data: MultimodalDataModule) -> list[str]:
    """A detector's. A new run has those that it trains on, and those of `init_from` that it will be scored on."""
    earlier = settings.origin.classes if settings.origin else []
    if settings.ckpt or not settings.trains:
        return earlier
    tasks = [entry.producer.setup.task for entry in data.pipeline.entries["train"].values()]
    return [name for name in tasks[0].classes if name in earlier or any(name in task.categories for task in tasks)]


def _warn_of_dpo_settings(tuning: Tuning) -> None:
    defaults = vars(Tuning()).items()
    if idle := [f"model.{key}" for key, value in defaults if key.startswith("dpo_") and getattr(tuning, key) != value]:
        warn(f"no entry has the task `preference`, so {', '.join(idle)} can have no effect.")

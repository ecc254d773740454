"""One run in one process: train, validate, test or predict, and write the results."""

import json
import logging
import math
import sys
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from lit_mm.batches.isolation import check_attention
from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError, LitMMWarning, warn
from lit_mm.models.recipes import Recipe, processor_of, recipe_of
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.worker_batches import TrainingStream
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show
from lit_mm.sources.parsing.tables import fold
from lit_mm.stream.lanes import Topology
from lit_mm.training.checkpoint.bases import model_settings
from lit_mm.training.checkpoint.files import read_checkpoint
from lit_mm.training.checkpoint.lessons import lesson_of
from lit_mm.training.checkpoint.saving import Direction, direction_of
from lit_mm.training.config.optimization import Optimization
from lit_mm.training.config.settings import Keywords, Settings
from lit_mm.training.module import VisionLanguageModule
from lit_mm.training.run.module_setup import build_module
from lit_mm.training.run.out_of_memory import naming_the_fix
from lit_mm.training.run.pasteable import short_path
from lit_mm.training.run.summary import show_summary
from lit_mm.training.run.trainer import build_trainer, check_options, process_count

_NOISE = (
    r".*sync_dist=True",  # Our values are the same on every rank already.
    r".*Checkpoint directory .* exists",
    r".*Experiment logs directory .* exists",
    r".*smaller than the logging interval",
    r".*Couldn't infer the batch indices",
    r".*predict returned None",
    r".*LeafSpec",
    r"Total length of `list`",  # There is no val entry.
    r"The `srun` command is available",  # One task is hidden from Lightning on purpose.
    r"the codec added",  # The model is resized here.
    r"\s*Online softmax is disabled",  # The compiler's note to its own authors.
)


def data_arguments(settings: Settings, recipe: Recipe) -> Keywords:
    values = {"run_dir": settings["run_dir"], **settings["data"]}
    return {**values, "processor": values.get("processor") or (lambda: processor_of(recipe))}


def check(settings: Settings) -> None:
    """Build the indexes and find the user's mistakes once, before there are ranks to repeat each message."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)
        check_options(settings)
        data, _ = prepared_data(settings, _checked_model(settings)[0])
        _watched_direction(settings, data)


def _checked_model(settings: Settings) -> tuple[Recipe, Tuning]:
    recipe, tuning = recipe_of(model_settings(settings))
    if settings["mode"] == "fit":
        tuning.check(*Optimization.of(settings))
    return recipe, tuning


def prepared_data(settings: Settings, recipe: Recipe) -> tuple[MultimodalDataModule, list[str]]:
    """The DataModule with a checkpoint's shots, and the categories that the weights will have trained on."""
    data, earlier = MultimodalDataModule(**data_arguments(settings, recipe)), []
    if path := settings["ckpt"] or settings["init_from"]:
        checkpoint = read_checkpoint(path)
        earlier = checkpoint["lit_mm"]["trained_categories"]
        if settings["ckpt"]:
            data.load_state_dict({**checkpoint[MultimodalDataModule.__qualname__], "stream": None})
    data.prepare_data()
    if settings["ckpt"]:
        _check_tokens(settings, checkpoint["lit_mm"]["data"], data)
    novel = {fold(name) for name in data.fewshot.novel} if data.fewshot else set()
    went_on = settings["ckpt"] and (checkpoint["lit_mm"]["data"]["fewshot"] or {}).get("phase") == "novel"
    if not went_on and (leaked := [name for name in earlier if fold(name) in novel]):
        raise ConfigError(
            f"{path} has trained on {', '.join(leaked)}, which this run calls novel. "
            "Train a base phase with the same split."
        )
    return data, sorted({*earlier, *data.trained_categories()})


def _check_tokens(settings: Settings, earlier: Keywords, data: MultimodalDataModule) -> None:
    """Weights may be scored in another form than they have learnt, if that needs no other embeddings."""
    form = {key: earlier.get(key) for key in ("template", "codec", "processor")}
    if not (changed := [f"data.{key}" for key, value in form.items() if value != settings["data"].get(key)]):
        return
    recipe = _checked_model(settings)[0]  # A new one, as a form adds its tokens to the recipe's tokenizer.
    as_trained = data_arguments({**settings, "data": settings["data"] | form}, recipe)
    if MultimodalDataModule(**as_trained).tokenizer.get_vocab() != data.tokenizer.get_vocab():
        raise ConfigError(
            f"with this {' and '.join(changed)} the model would have other tokens than {settings['ckpt']} has learnt. "
            "Remove the setting, or train them with init_from."
        )


def run(settings: Settings) -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    if settings["mode"] != "fit":
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`, callbacks")
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # It would advise the few fixed lengths that the rows have.
    logging.getLogger("torch._inductor.cudagraph_utils.__cudagraphs").addFilter(_is_not_on_distinct_sizes)
    # peft imports bitsandbytes for any adapter, which then reports the 4-bit kernels that it lacks.
    quantizes = settings["model"].get("quantize")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.NOTSET if quantizes else logging.ERROR)
    if settings["threads"]:
        torch.set_num_threads(settings["threads"])
    try:
        _run(settings)
    finally:
        if wandb := sys.modules.get("wandb"):
            wandb.finish()  # Else a sweep's next job would log into this one's run.


def _is_not_on_distinct_sizes(record: logging.LogRecord) -> bool:
    return "distinct sizes" not in record.getMessage()


def _run(settings: Settings) -> None:
    recipe, tuning = _checked_model(settings)
    data, categories = prepared_data(settings, recipe)
    for entry in (entry for named in data.pipeline.entries.values() for entry in named.values()):
        if (kind := entry.producer.setup.traits.batch_kind) not in VisionLanguageModule.batch_kinds:
            raise ConfigError(
                f"{entry.dataset.label}: {kind} batches are for a LightningModule of your own, "
                "as in examples/layout_to_image.py and examples/prototypical.py."
            )
    if data.options.packing and settings["mode"] == "fit":
        check_attention(data.pipeline.chat_format, settings["model"].get("attention"))
    better = _watched_direction(settings, data)
    lessons = {name: lesson_of(entry) for name, entry in data.pipeline.entries["train"].items()}
    trainer = build_trainer(settings, better, categories, lessons)
    if settings["mode"] == "fit":
        _check_validation_interval(trainer, data, process_count(settings))
    module = build_module(settings, recipe, tuning, data)
    with naming_the_fix(module, settings):
        weights = _fit_and_score(trainer, module, data, settings)
    if trainer.is_global_zero:
        _write_metrics(module.results, settings)
        best = getattr(trainer.checkpoint_callback, "best_model_score", None) if better else None
        show_summary(module.results, data.pipeline, settings, weights, None if best is None else float(best))


def _fit_and_score(
    trainer: Trainer, module: VisionLanguageModule, data: MultimodalDataModule, settings: Settings
) -> str | None:
    """All that the mode asks for. Returns the checkpoint that was scored."""
    weights = settings["ckpt"]
    if settings["mode"] == "fit":
        if settings["validate_first"] and data.names("val") and not weights:
            trainer.validate(module, data, verbose=False)
            module.results = {key.replace("val", "before", 1): value for key, value in module.results.items()}
        weights = _fit(trainer, module, data, weights)
    if settings["mode"] == "predict":
        trainer.predict(module, data, ckpt_path=weights, return_predictions=False)
    elif settings["mode"] == "validate":
        trainer.validate(module, data, ckpt_path=weights, verbose=False)
    elif data.names("test"):
        if trainer.is_global_zero:
            tested = weights or settings["init_from"]
            show(f"Testing {short_path(tested) if tested else 'the model as it was built'}")
        trainer.test(module, data, ckpt_path=weights, verbose=False)
    return weights


def _watched_direction(settings: Settings, data: MultimodalDataModule) -> Direction | None:
    """Only training with a val entry watches `checkpoint.monitor`."""
    if settings["mode"] != "fit":
        return None
    monitor = settings["checkpoint"]["monitor"]
    if data.names("val"):
        return direction_of(monitor, data)
    asked = {key: settings.get(key) for key in ("early_stopping", "validate_first")}
    if idle := [key for key, value in {**asked, "checkpoint.monitor": monitor != "val/loss"}.items() if value]:
        warn(f"without a val entry, {' and '.join(idle)} can have no effect. Add one, or give a train entry `holdout`.")
    return None


def _check_validation_interval(trainer: Trainer, data: MultimodalDataModule, ranks: int) -> None:
    """A whole number counts batches within an epoch, unless check_val_every_n_epoch is null."""
    interval, accumulation = trainer.val_check_interval, trainer.accumulate_grad_batches
    if not isinstance(interval, int) or trainer.check_val_every_n_epoch is None or not trainer.limit_val_batches:
        return
    stream = TrainingStream.of(data.pipeline.entries["train"], data.options)
    batches = stream.steps_per_epoch(Topology(data.options.batch_size, 0, ranks, accumulation)) * accumulation
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if 0 < batches < interval:
        raise ConfigError(
            f"trainer.val_check_interval is longer than an epoch, which has {batches} batches. "
            "Set trainer.check_val_every_n_epoch=null."
        )


def _fit(trainer: Trainer, module: VisionLanguageModule, data: MultimodalDataModule, resume: str | None) -> str | None:
    """Train, and return the checkpoint to test: the best if there was a validation, else the last."""
    trainer.fit(module, datamodule=data, ckpt_path=resume)
    folder = Path(trainer.default_root_dir) / "checkpoints"
    # Without validation we keep no best checkpoint, and the callback may be one of the user's.
    best = getattr(trainer.checkpoint_callback, "best_model_path", None) if data.names("val") else None
    found = next((str(path) for path in (best, folder / "last.ckpt", resume) if path and Path(path).exists()), None)
    found = trainer.strategy.broadcast(found)
    # Without a shared disk the other nodes lack the file; all ranks then test the weights that they hold.
    return found if trainer.strategy.reduce_boolean_decision(bool(found and Path(found).exists())) else None


def _write_metrics(results: dict[str, float], settings: Settings) -> None:
    folder = Path(settings["run_dir"])
    path = folder / "metrics.json"
    tested_in_place = settings["mode"] != "fit" and path.is_file() and (folder / "checkpoints").is_dir()
    earlier = json.loads(path.read_text(encoding="utf-8")) if tested_in_place else {}
    finite = {key: value if math.isfinite(value) else None for key, value in results.items()}  # JSON has no NaN.
    write_text(path, json.dumps(earlier | finite, indent=1, ensure_ascii=False) + "\n")

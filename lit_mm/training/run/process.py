"""One run in one process: train, validate, test or predict, and write the results."""

import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from lit_mm.batches.isolation import check_attention
from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import short_path, show
from lit_mm.runtime.ranks import own_rank
from lit_mm.stream.lanes import Topology
from lit_mm.training.checkpoint.contents import RecordRun, stored_sections
from lit_mm.training.config.settings import Settings, leaves, rule_of
from lit_mm.training.module import VisionLanguageModule
from lit_mm.training.run.out_of_memory import naming_the_fix
from lit_mm.training.run.preparing import build_module, checked_model, prepared_data, watched_direction
from lit_mm.training.run.summary import show_summary
from lit_mm.training.run.trainer import build_trainer, process_count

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


def run(settings: Settings) -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    if not settings.trains:
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`, callbacks")
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # It would advise the few fixed lengths that the rows have.
    logging.getLogger("torch._inductor.cudagraph_utils.__cudagraphs").addFilter(_is_not_on_distinct_sizes)
    # peft imports bitsandbytes for any adapter, which then reports the 4-bit kernels that it lacks.
    quantizes = settings.model.get("quantize")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.NOTSET if quantizes else logging.ERROR)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    try:
        _run(settings)
    finally:
        if wandb := sys.modules.get("wandb"):
            wandb.finish()  # Else a sweep's next job would log into this one's run.


def _is_not_on_distinct_sizes(record: logging.LogRecord) -> bool:
    return "distinct sizes" not in record.getMessage()


def _run(settings: Settings) -> None:
    recipe, tuning = checked_model(settings)
    data = prepared_data(settings, recipe)
    _check_batch_kinds(data, settings.has_detector)
    if data.options.packing and settings.trains:
        check_attention(data.pipeline.chat_format, settings.model.get("attention"))
    better = watched_direction(settings, data)
    earlier = settings.origin.trained_categories if settings.origin else []
    record = RecordRun(settings, sorted({*earlier, *data.trained_categories()}), data.pipeline.entries["train"])
    trainer = build_trainer(settings, better, record)
    if settings.trains:
        _check_validation_interval(trainer, data, process_count(settings))
    module = build_module(settings, recipe, tuning, data)
    module.scoring_settings = _scoring_settings(settings)
    with naming_the_fix(module, settings), _saying_what_is_kept(module, settings):
        weights = _fit_and_score(trainer, module, data, settings)
    if trainer.is_global_zero:
        _write_metrics(module.results, settings)
        best = getattr(trainer.checkpoint_callback, "best_model_score", None) if better else None
        if not _is_temporary(settings):
            show_summary(module.results, data.pipeline, settings, weights, None if best is None else float(best))
        for journal in module.journals.values():
            journal.remove()


def _is_temporary(settings: Settings) -> bool:
    """As the run of `lit-mm predict` is, whose folder the user never sees."""
    return settings.run_dir.endswith(".partial")


def _scoring_settings(settings: Settings) -> str:
    """Those that may change an answer, beside the weights."""
    values = {**stored_sections(settings), "seed": settings.seed, "precision": settings.trainer["precision"]}
    deciding = {key: value for key, value in leaves(values) if rule_of(key).decides_result or len(key) == 1}
    return repr(sorted(item for item in deciding.items() if item[1] is not None and "eval_batch_size" not in item[0]))


@contextmanager
def _saying_what_is_kept(module: VisionLanguageModule, settings: Settings) -> Iterator[None]:
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        if module.journals and own_rank() == 0:
            folder = "" if _is_temporary(settings) else f", with run_dir={short_path(settings.run_dir)}"
            show(f"The answers so far are kept. To go on, give the same command again{folder}.")
        raise


def _check_batch_kinds(data: MultimodalDataModule, is_detector: bool) -> None:
    for entry in (entry for named in data.pipeline.entries.values() for entry in named.values()):
        label, kind = entry.dataset.label, entry.producer.setup.traits.batch_kind
        if is_detector != (kind == "boxes"):
            raise ConfigError(f"{label}: the task `boxes` and model=detector go together. Use both, or neither.")
        if not is_detector and kind not in VisionLanguageModule.batch_kinds:
            raise ConfigError(
                f"{label}: {kind} batches are for a LightningModule of your own, "
                "as in examples/layout_to_image.py and examples/prototypical.py."
            )


def _fit_and_score(
    trainer: Trainer, module: VisionLanguageModule, data: MultimodalDataModule, settings: Settings
) -> str | None:
    """All that the mode asks for. Returns the checkpoint that was scored."""
    weights = settings.lightning_ckpt
    if settings.trains:
        if settings.validate_first and data.names("val") and not weights:
            trainer.validate(module, data, verbose=False)
            module.results = {key.replace("val", "before", 1): value for key, value in module.results.items()}
        weights = _fit(trainer, module, data, weights)
    if settings.mode == "predict":
        trainer.predict(module, data, ckpt_path=weights, return_predictions=False)
    elif settings.mode == "validate":
        trainer.validate(module, data, ckpt_path=weights, verbose=False)
    elif data.names("test"):
        if trainer.is_global_zero:
            tested = weights or settings.ckpt or settings.init_from
            show(f"Testing {short_path(tested) if tested else 'the model as it was built'}")
        trainer.test(module, data, ckpt_path=weights, verbose=False)
    return weights


def _check_validation_interval(trainer: Trainer, data: MultimodalDataModule, ranks: int) -> None:
    """A whole number counts batches within an epoch, unless check_val_every_n_epoch is null."""
    interval, accumulation = trainer.val_check_interval, trainer.accumulate_grad_batches
    if not isinstance(interval, int) or trainer.check_val_every_n_epoch is None or not trainer.limit_val_batches:
        return
    assert data.pipeline.stream, "training has a train entry"
    topology = Topology(data.options.batch_size, 0, ranks, accumulation)
    batches = data.pipeline.stream.steps_per_epoch(topology) * accumulation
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
    folder = Path(settings.run_dir)
    path = folder / "metrics.json"
    tested_in_place = not settings.trains and path.is_file() and (folder / "checkpoints").is_dir()
    earlier = json.loads(path.read_text(encoding="utf-8")) if tested_in_place else {}
    finite = {key: value if math.isfinite(value) else None for key, value in results.items()}  # JSON has no NaN.
    write_text(path, json.dumps(earlier | finite, indent=1, ensure_ascii=False) + "\n")

"""Build Lightning's Trainer, with its callbacks and loggers, from a run's settings."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_mm.errors import ConfigError, located, unknown
from lit_mm.training.callbacks.divergence import StopOnDivergence
from lit_mm.training.callbacks.progress import NameStalledRanks, PlainProgressBar, Throughput
from lit_mm.training.callbacks.resuming import KeepRates, SeededSteps, WholeRunResults
from lit_mm.training.callbacks.step_logging import LogSteps
from lit_mm.training.checkpoint.saving import (
    AtomicCheckpointIO,
    BestCheckpoint,
    Direction,
    EarlyStoppingWithOwnPatience,
    SaveLast,
)
from lit_mm.training.config.precision import precision_of
from lit_mm.training.config.settings import Settings, escaped
from lit_mm.training.speed.path_choice import ChoosePath

T = TypeVar("T")


def _instantiated(value: Any) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if not (isinstance(value, dict) and "_target_" in value):
        return value
    try:
        return instantiate(escaped(escaped(value)), _convert_="all")  # It resolves each value twice.
    except InstantiationException as error:
        raise ConfigError(" ".join(str(error).split())) from None


def _named(named: object, section: str, kind: type[T], **defaults: object) -> Iterator[T]:
    """The objects of a section that holds each under a name of its own."""
    if not isinstance(named, dict) or "_target_" in named:
        raise ConfigError(f"each of `{section}` stands under a name of its own, as in `mine: {{_target_: PATH}}`.")
    for name, config in named.items():
        if config is None:
            continue
        with located(f"{section}.{name}"):
            built = _instantiated({**defaults, **config} if isinstance(config, dict) else config)
            if not isinstance(built, kind):
                raise ConfigError(f"this needs a `_target_` that names a Lightning {kind.__name__.lower()}.")
        yield built


def process_count(settings: Settings) -> int:
    trainer = settings.trainer
    devices = trainer["devices"]
    if devices in ("auto", -1, "-1"):
        devices = 1 if trainer["accelerator"] == "cpu" else torch.cuda.device_count()
    if isinstance(devices, str):
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    count = devices if isinstance(devices, int) else len(devices)
    return max(1, count) * trainer["num_nodes"]


def check_options(settings: Settings) -> None:
    known = inspect.signature(Trainer).parameters
    for key in settings.trainer:
        if key not in known:
            raise unknown("trainer option", key, known)
    if not settings.trainer.get("enable_checkpointing", True):
        raise ConfigError(
            "trainer.enable_checkpointing=false: a run needs its checkpoints, to resume and to test its best weights. "
            "Remove this setting. With checkpoint.every_n_steps=null, last.ckpt is saved only after each epoch."
        )


def build_trainer(settings: Settings, better: Direction | None, record: Callback) -> Trainer:
    """`better` is the way in which `checkpoint.monitor` improves, and None for a run that does not watch it.

    `record` fills the run's checkpoints.
    """
    check_options(settings)
    folder, saving = Path(settings.run_dir), settings.checkpoint
    last = folder / "checkpoints" / "last.ckpt"
    options = dict(settings.trainer)
    if isinstance(options["strategy"], dict) and options["strategy"].get("data_parallel_size") == "all":
        options["strategy"] = {**options["strategy"], "data_parallel_size": process_count(settings)}
    options = {key: _instantiated(value) for key, value in options.items()}
    options["precision"] = precision_of(settings)
    if options["max_steps"] == -1 and options["max_epochs"] is None:
        options["max_epochs"] = settings.default_epochs
    callbacks: list[Callback] = [
        SeededSteps(settings.seed),
        NameStalledRanks(),
        Throughput(),
        record,
        *map(_instantiated, options.pop("callbacks", None) or ()),
        *_named(settings.callbacks or {}, "callbacks", Callback),
    ]
    if not settings.has_detector:  # After the user's callbacks, which may change what trains.
        callbacks.append(ChoosePath(settings.model.get("attention")))
    if settings.trains:
        callbacks.append(LogSteps(folder, settings.ckpt))
    if settings.ckpt:
        callbacks.insert(0, KeepRates())
    if better:
        if patience := settings.early_stopping:
            callbacks.append(EarlyStoppingWithOwnPatience(saving.monitor, better, patience))
        # First, as the Trainer's `checkpoint_callback` is the first one, and its best checkpoint is the one to test.
        callbacks.insert(0, BestCheckpoint(last.parent, settings.ckpt, saving.monitor, better))
    callbacks += [StopOnDivergence(last), WholeRunResults(), SaveLast(last, saving.every_n_steps)]
    if options.get("enable_progress_bar", True) and not any(isinstance(item, ProgressBar) for item in callbacks):
        callbacks.append(PlainProgressBar())
    loggers = list(_named(settings.logger or {}, "logger", Logger, save_dir=str(folder)))  # type: ignore[type-abstract]
    defaults = {"logger": loggers or False, "default_root_dir": folder, "plugins": [AtomicCheckpointIO()]}
    try:
        return Trainer(**{**defaults, **options}, callbacks=callbacks)
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise ConfigError(f"trainer: {error}") from None

"""When a run saves a checkpoint: `last.ckpt` as it goes and before a signal ends it, `best.ckpt` by a score."""

import copy
import re
import shutil
import signal
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError, unknown, warn
from lit_mm.metrics import higher_is_better
from lit_mm.pipeline.counts import OverBudget
from lit_mm.runtime import signals
from lit_mm.runtime.cache import remove_drafts, replacing
from lit_mm.runtime.console import show
from lit_mm.runtime.ranks import largest
from lit_mm.training.evaluation.prediction_files import keep_as_best
from lit_mm.training.lightning_private import turn_off_signal_handling, validate_now, validation_follows
from lit_mm.training.losses.dpo import SCORES, pair_entries

Direction = Literal["min", "max"]

_KEY, _VERSION = "lit_mm_stop", 1
_OUTDATED = "lit_mm_best_is_outdated"


def save_draft(content: Any, draft: Path) -> None:
    """Given a path, torch reports a failed write as a RuntimeError, as it does a data worker that dies meanwhile."""
    try:
        with draft.open("wb") as file:
            torch.save(content, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # After a failed write, torch fails to end the archive.
            raise error.__context__ from None
        raise


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own write goes through /tmp, which may be another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        remove_drafts(Path(path))
        with replacing(Path(path)) as draft:
            save_draft(checkpoint, draft)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class SaveLast(Checkpoint):
    """Keeps `last.ckpt` current: every so many optimizer steps, after each epoch, and on a stop signal.

    It also has the run's last step followed by a validation, and makes up for one that a stop cut short.
    """

    def __init__(self, path: Path, every_n_steps: int | None = None) -> None:
        self.path, self.every_n_steps = path, every_n_steps
        self._validation_due = self._in_mid_step = self._same_limits = False
        self._before_validation: dict[str, Any] | None = None
        self._reached_max_steps: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        turn_off_signal_handling(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self._reached_max_steps is not None:
            trainer.fit_loop.epoch_loop.max_steps = self._reached_max_steps
        if self._validation_due:
            validate_now(trainer)
            self._validation_due = False
        elif self._same_limits and _stopped_early(trainer):
            trainer.should_stop = True
        signals.defer(_show_notice if trainer.is_global_zero else None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.stop_deferring()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        self._in_mid_step = trainer.global_step == self._step
        if self._in_mid_step:
            return
        self._step = trainer.global_step
        if self._step == trainer.max_steps:
            trainer.should_stop = True
        self._validation_due = validation_follows(trainer)
        self._stop_if_signalled(trainer)
        if self.every_n_steps and self._step % self.every_n_steps == 0:
            trainer.save_checkpoint(self.path, weights_only=False)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In mid-step, a checkpoint would lack the gradients that have been accumulated.
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not self._in_mid_step:
            self._before_validation = copy.deepcopy(trainer.fit_loop.state_dict())

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self._before_validation is not None:
            self._stop_if_signalled(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation, self._validation_due = None, False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_due = False
        trainer.save_checkpoint(self.path, weights_only=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Bad val samples must not cost the training that came before their validation."""
        if isinstance(exception, OverBudget) and self._before_validation is not None:
            trainer.save_checkpoint(self.path, weights_only=False)

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        if not (number := largest(next(iter(signals.received()), 0))):
            return
        signals.give_notice(number)
        if trainer.is_global_zero:
            show(f"Saving {self.path}")
        trainer.save_checkpoint(self.path, weights_only=False)
        if trainer.is_global_zero:
            show(f"Stopped by {signal.Signals(number).name} after step {self._step}.")
        raise signals.Stopped(number)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"version": _VERSION, "validation_due": self._validation_due, "limits": _limits(trainer)}
        if self._before_validation is not None and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] = self._before_validation  # A resume must not score half a validation.

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(_KEY, {})
        if trainer.state.fn != "fit" or stored.get("version") != _VERSION:
            return
        self._validation_due, self._same_limits = stored["validation_due"], stored["limits"] == _limits(trainer)
        if self._validation_due and checkpoint["global_step"] == trainer.max_steps:
            # Else Lightning would see no step left, and never call `on_train_start`.
            self._reached_max_steps = trainer.max_steps
            trainer.fit_loop.epoch_loop.max_steps += 1


def _show_notice(number: int) -> None:
    caution = " A second Ctrl-C ends the run without saving." if number == signal.SIGINT else ""
    show(f"Got {signal.Signals(number).name}: finishing the step, then saving.{caution}")


def _limits(trainer: Trainer) -> list[int | None]:
    """A run that stopped early stays stopped, unless it is resumed with other limits."""
    return [trainer.max_steps, trainer.max_epochs]


def _stopped_early(trainer: Trainer) -> bool:
    return any(stop.wait_count >= stop.patience for stop in trainer.early_stopping_callbacks)


class EarlyStoppingWithOwnPatience(EarlyStopping):
    """Keeps this run's patience in a resume, where Lightning would take the checkpoint's."""

    def __init__(self, monitor: str, mode: str, patience: int) -> None:
        """It is not strict, as `BestCheckpoint` refuses a score that is missing."""
        super().__init__(monitor, patience=patience, mode=mode, strict=False, check_on_train_epoch_end=False)

    @property
    def state_key(self) -> str:
        """That of the base class, under which checkpoints hold the count so far."""
        return super().state_key.replace(type(self).__qualname__, EarlyStopping.__qualname__, 1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "patience": self.patience})


class BestCheckpoint(ModelCheckpoint):
    """Keeps `best.ckpt`. The best so far is the one beside the resumed file, as the run may have been moved."""

    def __init__(self, folder: Path, resumed: str | None, monitor: str, mode: str) -> None:
        super().__init__(
            folder, "best", monitor, mode=mode, enable_version_counter=False, save_on_train_epoch_end=False
        )
        self._own, self._last = folder.resolve() / "best.ckpt", folder / "last.ckpt"
        self._earlier = Path(resumed).resolve().with_name("best.ckpt") if resumed else None
        self._is_outdated = False
        """Whether the best so far was scored on other samples."""

    @property
    def state_key(self) -> str:
        """That of the base class, under which checkpoints hold the best score so far."""
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__, 1)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self.monitor not in trainer.callback_metrics:
            self._save_and_refuse_the_monitor(trainer)
        if self._is_outdated and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._set_aside(trainer)
        before = self.best_model_score
        super().on_validation_end(trainer, pl_module)
        if self.best_model_score is not before and trainer.is_global_zero:
            keep_as_best(Path(trainer.default_root_dir), pl_module.outcomes)

    def _set_aside(self, trainer: Trainer) -> None:
        """The earlier best may still be the better model, so the new one does not overwrite it."""
        self._is_outdated = False
        if trainer.is_global_zero and self._own.is_file():
            kept = self._own.rename(self._own.with_name(f"best-before-{trainer.global_step}.ckpt"))
            show(f"best.ckpt is chosen anew, as the validation has changed. The earlier one is now {kept.name}.")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_outdated:
            checkpoint[_OUTDATED] = True

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning calls this before it gives the callbacks their states, so early stopping starts anew too."""
        changed = pl_module.data.pipeline.changed_val_entries(checkpoint[MultimodalDataModule.__qualname__])
        is_watched = any(self.monitor == "val/loss" or f"{self.monitor}".startswith(f"val/{name}/") for name in changed)
        self._is_outdated = trainer.state.fn == "fit" and (is_watched or _OUTDATED in checkpoint)
        for callback in trainer.early_stopping_callbacks if self._is_outdated else ():
            checkpoint["callbacks"].pop(callback.state_key, None)

    def _save_and_refuse_the_monitor(self, trainer: Trainer) -> None:
        """Only a validation shows how a metric names its scores, and the training up to it is not to be lost."""
        trainer.save_checkpoint(self._last, weights_only=False)
        scores = [name for name in trainer.callback_metrics if name.startswith("val/")]
        fault = unknown("checkpoint.monitor", self.monitor, scores)
        raise ConfigError(f"{fault} Resume with ckpt={self._last} and another checkpoint.monitor.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        score = state_dict["best_model_score"]
        if (score is None and not self._is_outdated) or self._earlier is None or not self._earlier.is_file():
            return
        self.best_model_path = str(self._earlier)
        if not self._is_outdated:  # Else the first validation writes a best.ckpt.
            self.best_model_score = self.kth_value = score
            self.kth_best_model_path, self.best_k_models = str(self._own), {str(self._own): score}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A resume in another folder takes the best so far along."""
        super().on_train_start(trainer, pl_module)
        if self._earlier not in (None, self._own) and self.best_model_score is not None and trainer.is_global_zero:
            with replacing(self._own) as draft:
                shutil.copyfile(self.best_model_path, draft)


def direction_of(monitor: str, data: MultimodalDataModule) -> Direction:
    """Which way `checkpoint.monitor` improves. A wrong name is refused here; Lightning would first train an epoch."""
    if monitor == "val/loss":
        return "min"
    of_pairs = [f"val/{entry}/{name}" for entry in pair_entries(data.pipeline, "val") for name in SCORES]
    if (own := "/".join(str(monitor).split("/")[:3])) in of_pairs:
        return "min" if "/rejected_" in own else "max"
    known = [f"val/{entry}/{name}" for entry in data.names("val") for name in ("loss", *data.metrics(entry, "val"))]
    # A score's name starts with its metric's, as do `map_50` and `loss/novel`.
    if not any(re.match(f"{re.escape(name)}(?![A-Za-z0-9])", str(monitor)) for name in known):
        raise unknown("checkpoint.monitor", monitor, ["val/loss", *known, *of_pairs])
    _, entry, score = monitor.split("/", 2)
    if (higher := higher_is_better(score, data.pipeline.entry(entry, "val").new_metrics())) is None:
        higher = not score.partition("/")[0].endswith(("loss", "cer", "wer"))
        warn(
            f"the metric of {monitor} does not say which way is better, so {'higher' if higher else 'lower'} is taken. "
            "Set `higher_is_better` on its class."
        )
    return "max" if higher else "min"

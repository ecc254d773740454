"""Stop a run whose numbers are no longer finite, before a checkpoint takes them in."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.utils import get_total_norm

from lit_mm.errors import LitMMError
from lit_mm.models.weight_types import local_part
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.training.callbacks.progress import logging_interval

_SKIPPED_IN_A_ROW = 20
"""fp16's scaler skips a step that overflows. A loss that stays so for this many steps will not recover."""
_NAMED_SAMPLES = 16
_LOSS, _GRADIENT, _WEIGHTS = range(3)
_FAULTS = ("the loss of step {} is", "the gradient of step {} is", "the weights after step {} are")


class Diverged(LitMMError):
    """Training gave a NaN or an infinity."""


@dataclass
class _Step:
    number: int
    keys: list[str] = field(default_factory=list)
    loss: Tensor | float = 0.0
    """Summed over the step's batches, and left on the device until it is read. So is the gradient's norm."""
    gradient: Tensor | float = 0.0


class _Fault(NamedTuple):
    """Faults sort by time, and a cause before its effects."""

    step: int
    what: int
    keys: list[str]


class StopOnDivergence(Callback):
    """It reads the device only where the run waits for it anyway: at logging, before a validation and before a save."""

    def __init__(self, last: Path) -> None:
        self.last = last
        self._unread: list[_Step] = []
        self._latest: _Step | None = None
        """The last step that was read, until the weights that it made have been checked."""
        self._skipped: list[_Step] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = _Step(trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = self._step
        step.keys += [key for row in batch.keys for key in row]
        step.loss = step.loss + outputs["loss"].detach()
        if trainer.global_step == step.number:
            step.gradient = 0.0 if _skips_steps(trainer) else pl_module.gradient_norm
            self._unread.append(step)
            self._step = _Step(step.number + 1)
            if step.number % logging_interval(trainer) == 0:
                self._stop_on(self._fault_in_steps(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_all(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._check_all(trainer, pl_module)

    def _check_all(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fault = self._fault_in_steps(trainer)
        step, self._latest = self._latest, None
        trained = (weight.detach() for weight in pl_module.parameters() if weight.requires_grad)
        if step and not fault and not math.isfinite(_norm(trained)):
            fault = _Fault(step.number, _WEIGHTS, step.keys)
        self._stop_on(fault)

    def _fault_in_steps(self, trainer: Trainer) -> _Fault | None:
        steps, self._unread = self._unread, []
        for step in steps:
            self._latest = step
            self._skipped = [] if math.isfinite(step.loss) else [*self._skipped, step]
            if len(self._skipped) >= (_SKIPPED_IN_A_ROW if _skips_steps(trainer) else 1):
                return _Fault(self._skipped[0].number, _LOSS, self._skipped[0].keys)
            if not math.isfinite(step.gradient):
                return _Fault(step.number, _GRADIENT, step.keys)
        return None

    def _stop_on(self, own: _Fault | None) -> None:
        """Every rank stops, and names the samples of the ranks on which the first fault showed."""
        faults = sorted(filter(None, from_each_rank(own)))
        if not faults:
            return
        step, what, _ = faults[0]
        keys = [key for fault in faults if (fault.step, fault.what) == (step, what) for key in fault.keys]
        more = f" and {len(keys) - _NAMED_SAMPLES} more" if len(keys) > _NAMED_SAMPLES else ""
        kept = f"{self.last} is from before that." if self.last.exists() else "No checkpoint had been saved."
        raise Diverged(
            f"{_FAULTS[what].format(step)} not finite, on the samples {', '.join(keys[:_NAMED_SAMPLES])}{more}. "
            f"{kept} Look at those samples, or lower model.lr and start again or from best.ckpt, "
            "as too high a rate spoils the weights while they are still finite."
        )


def _skips_steps(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    """Of the parts that this rank holds."""
    with torch.no_grad():
        return get_total_norm([local_part(tensor) for tensor in tensors])

"""How the rates change after the warm-up. Each schedule is a function of the step, so a resume needs no state."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_mm.errors import ConfigError, unknown
from lit_mm.models.choice import Choice
from lit_mm.runtime import components

Decay = Callable[[float], float]
"""From the steps since the warm-up to a share of the full rate."""

_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}
COSINE = Choice("cosine")
_LENGTH_PARAMETERS = ("total_steps", "T_max", "num_training_steps")


def build_decay(choice: Choice, steps: float, lr: float, final_ratio: float) -> Decay:
    """`steps` is the length of the run after its warm-up."""
    if choice.name not in _CURVES and "." not in choice.name:
        raise unknown("schedule", choice.name, _CURVES)
    if final_ratio and choice.name not in ("cosine", "linear"):
        raise ConfigError(f"the schedule {choice.name} does not use model.final_lr_ratio. Set that to 0.")
    if choice.name not in _CURVES:
        return _TorchSchedule(choice, steps, lr)
    if choice.options:
        raise ConfigError(
            f"the schedule {choice.name} has no option {next(iter(choice.options))!r}. "
            "Its shape is set by model.warmup and model.final_lr_ratio."
        )
    curve = _CURVES[choice.name]
    return lambda step: final_ratio + (1 - final_ratio) * curve(min(1.0, step / steps))


class _RateOnly(torch.optim.Optimizer):
    """Holds one rate for a scheduler to change, and trains nothing."""

    def __init__(self, lr: float) -> None:
        super().__init__([torch.zeros(1)], {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        return None


class _TorchSchedule:
    """Runs a torch scheduler on a stand-in optimizer, and reads from it the share of the full rate."""

    def __init__(self, choice: Choice, steps: float, lr: float) -> None:
        self._choice, self._steps, self._lr = choice, steps, lr
        self._factory = components.factory_of(choice.name, {}, "schedule")
        if not callable(self._factory) or "optimizer" not in inspect.signature(self._factory).parameters:
            raise ConfigError(f"the schedule {choice.name} must take an `optimizer`, as torch's schedulers do.")
        self._restart()

    def _restart(self) -> None:
        self._optimizer, self._step, name = _RateOnly(self._lr), 0, self._choice.name
        length = math.ceil(self._steps) if math.isfinite(self._steps) else self._steps
        offered = {"optimizer": self._optimizer, **dict.fromkeys(_LENGTH_PARAMETERS, length)}
        self._scheduler = components.construct(self._factory, self._choice.options, f"{name} schedule", offered)
        if not isinstance(self._scheduler, LRScheduler) or isinstance(self._scheduler, ReduceLROnPlateau):
            raise ConfigError(f"the schedule {name} must be a torch scheduler that follows the step, and no score.")

    def __call__(self, step: float) -> float:
        wanted = int(min(step, self._steps))
        if wanted < self._step:
            self._restart()
        while self._step < wanted:
            self._optimizer.step()
            try:
                self._scheduler.step()
            except (ArithmeticError, TypeError, ValueError) as error:
                raise ConfigError(f"the schedule {self._choice} fails after {self._step} steps: {error}") from None
            self._step += 1
        return float(self._optimizer.param_groups[0]["lr"]) / self._lr

"""The optimizer and the schedule of its rates, each by short name or dotted path.

Rates and weight decay come with the groups of weights. A schedule is a function of the step, so it has no state.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import SGD, Adafactor, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_mm.errors import ConfigError, unknown
from lit_mm.models.options import Choice
from lit_mm.runtime import components

Groups = list[dict[str, Any]]
"""torch's parameter groups."""


def adamw(params: Groups, betas: Sequence[float] = (0.9, 0.98), eps: float = 1e-8, fused: bool | None = None) -> AdamW:
    """By default it is fused where the weights are on a GPU, also if it resumes from a state that was not."""
    first, second = betas
    if fused is None:
        fused = all(weight.is_cuda for group in params for weight in group["params"])
    kernel: dict[str, Any] = {"foreach": not fused, "fused": fused or None}
    optimizer = AdamW(params, betas=(first, second), eps=eps, **kernel)
    optimizer.register_load_state_dict_pre_hook(partial(_with_options, kernel))
    return optimizer


def _with_options(options: dict[str, Any], optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return state | {"param_groups": [group | options for group in state["param_groups"]]}


OPTIMIZERS: components.Registry = {"adamw": adamw, "sgd": SGD, "adafactor": Adafactor}


def build_optimizer(choice: Choice, groups: Groups, lr: float) -> Optimizer:
    """`lr` is for a class that cannot be built without one. Each group's own rate wins over it."""
    for key in ("lr", "weight_decay"):
        if key in choice.options:
            raise ConfigError(f"optimizer.{key} would have no effect, as each part has its own. Set model.{key}.")
    factory = components.factory_of(choice.name, OPTIMIZERS, "optimizer")
    if not callable(factory) or not inspect.signature(factory).parameters:
        raise ConfigError(f"{choice.name} does not take weights. Name an optimizer, such as torch.optim.SGD.")
    what = f"{choice.name} optimizer"
    optimizer = components.construct(partial(factory, groups), choice.options, what, {"lr": lr})
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{choice.name} does not give a torch optimizer. Name one, such as torch.optim.SGD.")
    if "weight_decay" not in optimizer.defaults and any(group["weight_decay"] for group in groups):
        raise ConfigError(f"the optimizer {choice.name} has no weight decay. Set model.weight_decay=0.")
    return optimizer


Decay = Callable[[float], float]
"""From the steps since the warm-up to a share of the full rate."""

_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}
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

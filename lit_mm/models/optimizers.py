"""Optimizers by short name or dotted path. Rates and weight decay come with the groups of weights."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.optim import SGD, Adafactor, AdamW, Optimizer

from lit_mm.errors import ConfigError
from lit_mm.models.choice import Choice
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
ADAMW = Choice("adamw")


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

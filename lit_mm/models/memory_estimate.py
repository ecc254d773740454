"""What a model's weights, their gradients and the optimizer's state will take on each device."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lit_mm.models.adapters import BYTES_PER_WEIGHT, adapted_weights
from lit_mm.models.optimizers import build_optimizer
from lit_mm.models.options import Choice
from lit_mm.models.tuning import Tuning
from lit_mm.models.weight_types import held_types

_SIDES = (67, 71, 2, 3, 5, 7)
"""Of a stand-in weight. They differ, so the shape of its optimizer's state tells which side each length follows."""


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on the device that holds most. Activations come on top."""

    weights: int
    gradients: int
    optimizer: int | None
    """None for an optimizer that cannot be tried on a stand-in."""
    unquantized_experts: str = ""
    """How much of `weights` is a mixture's experts that `quantize` does not reach, in words."""

    @classmethod
    def of(cls, model: Any, tuning: Tuning, optimizer: Choice, shards: int = 1) -> "MemoryEstimate":
        """Before the weights are placed. None of them is read."""
        types, four_bit = held_types(model, tuning.frozen_type), adapted_weights(model) if tuning.quantize else []
        weights, experts, trained = 0.0, 0.0, []
        for name, weight in model.named_parameters():
            each = BYTES_PER_WEIGHT if name in four_bit else types.get(name, weight.dtype).itemsize
            size = each * _shard_size(weight.shape, shards)
            weights += size
            if tuning.quantize and ".experts." in name and name not in four_bit and not weight.requires_grad:
                experts += size
            if weight.requires_grad:
                trained.append(weight.shape)
        gradients = sum(torch.float32.itemsize * _shard_size(shape, shards) for shape in trained)
        bits = torch.finfo(tuning.frozen_type).bits
        left = f"{tuning.quantize} leaves the experts in {bits} bits: {in_units(round(experts))}" if experts else ""
        return cls(round(weights), gradients, _state_size(optimizer, trained, shards), left)

    @property
    def total(self) -> int:
        return self.weights + self.gradients + (self.optimizer or 0)

    def __str__(self) -> str:
        state = "an unknown amount" if self.optimizer is None else in_units(self.optimizer)
        weights = f"{in_units(self.weights)} of weights"
        if self.unquantized_experts:
            weights += f" ({self.unquantized_experts})"
        return f"{weights}, {in_units(self.gradients)} of gradients, {state} of optimizer state"


def in_units(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _shard_size(shape: Sequence[int], shards: int) -> int:
    return math.ceil(shape[0] / shards) * math.prod(shape[1:]) if shape else 1


def _state_size(choice: Choice, shapes: Sequence[torch.Size], shards: int) -> int | None:
    state_of: Callable[[int], list[torch.Tensor]] = cache(lambda axes: _state_of_a_stand_in(choice, axes))
    total = 0
    try:
        for shape in shapes:
            real = dict(zip(_SIDES, shape, strict=False))
            for piece in state_of(len(shape)):
                sides = tuple(real.get(side, side) for side in piece.shape)
                total += piece.itemsize * _shard_size(sides, shards if sides == shape else 1)
    except Exception:  # A user's optimizer may need a closure, a GPU, or anything else.
        return None
    return total


def _state_of_a_stand_in(choice: Choice, axes: int) -> list[torch.Tensor]:
    weight = torch.nn.Parameter(torch.ones(_SIDES[:axes]))
    weight.grad = torch.ones_like(weight)
    optimizer = build_optimizer(choice, [{"params": [weight], "lr": 1e-3, "weight_decay": 0.0}], 1e-3)
    optimizer.step()
    return [piece for piece in optimizer.state[weight].values() if isinstance(piece, torch.Tensor)]


def capacity(device: torch.device, local_ranks: int) -> int | None:
    """A GPU's memory, or a rank's share of the host's. None where it is not known."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):  # A container's limit. Without one the file says "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limits) // local_ranks if limits else None

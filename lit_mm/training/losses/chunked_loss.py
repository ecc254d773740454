"""Cross-entropy over a large vocabulary, with the logits of only a few tokens in memory at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 2**25
"""The most logits that are made at once: 134 MB in float32, of which the backward pass holds a few copies."""
_FUSED_GAIN = 8
"""A compiled loss on a GPU makes no such copies, and keeps the logits in 16 bits. It takes this many times more."""


def tokens_per_chunk(vocabulary: int, fused: bool = False) -> int:
    return max(1, CHUNK * (_FUSED_GAIN if fused else 1) // vocabulary)


def chunked_losses(
    states: Tensor, targets: Tensor, head: torch.nn.Module, of_logits: Callable[[Tensor, Tensor], Tensor], size: int
) -> Tensor:
    """`of_logits(head(states), targets)`, for at most `size` tokens at a time. The backward pass makes them again.

    `states` is (tokens, width) and `targets` (tokens,).
    """
    count = math.ceil(len(states) / size)
    chunks = list(zip(states.tensor_split(count), targets.tensor_split(count), strict=True))
    project = _SharedLinear(head, len(chunks)) if type(head) is torch.nn.Linear else head

    def losses(own_states: Tensor, own_targets: Tensor) -> Tensor:
        return of_logits(project(own_states), own_targets)

    if not torch.is_grad_enabled():
        return torch.cat([losses(*chunk) for chunk in chunks])
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])


class _SharedLinear:
    """A linear head whose chunks add to one gradient. Autograd would make one of the weight's size for each chunk."""

    def __init__(self, head: torch.nn.Linear, chunks: int) -> None:
        kind = head.weight.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        self._weight, self._bias, self._chunks = head.weight, head.bias, chunks
        self.matrix = head.weight.detach().to(dtype)
        self._gradient: Tensor | None = None
        self._added = 0

    def __call__(self, states: Tensor) -> Tensor:
        logits = _Product.apply(states.to(self.matrix.dtype), self._weight, self)
        return logits if self._bias is None else logits + self._bias.to(logits.dtype)

    def add_gradient(self, of_logits: Tensor, states: Tensor) -> Tensor | None:
        """Add one chunk's part, in float32. The last chunk gets the weight's whole gradient."""
        if self._gradient is None:
            self._gradient = torch.zeros_like(self.matrix, dtype=torch.float32)
        rows = max(1, CHUNK // 4 // states.shape[1])
        for total, part in zip(self._gradient.split(rows), of_logits.T.split(rows), strict=True):
            total.add_(part @ states)
        self._added += 1
        if self._added < self._chunks:
            return None
        whole, self._gradient, self._added = self._gradient, None, 0
        return whole.to(self._weight.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, linear: _SharedLinear) -> Tensor:
        """`weight` is here to be given its gradient."""
        context.linear = linear
        context.save_for_backward(states)
        return states @ linear.matrix.T

    @staticmethod
    def backward(context: Any, of_logits: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        linear, (states,) = context.linear, context.saved_tensors
        states_train, weight_trains, _ = context.needs_input_grad
        of_states = of_logits @ linear.matrix if states_train else None
        return of_states, linear.add_gradient(of_logits, states) if weight_trains else None, None

"""The cross-entropy of each sample's answer, with the logits of only a few tokens in memory at a time."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.batches.flat_rows import flat_row
from lit_mm.errors import ConfigError
from lit_mm.models.adapters import unwrapped
from lit_mm.models.fast_path import FastPath, token_losses
from lit_mm.runtime.patching import forward_replaced
from lit_mm.runtime.transformers_private import attention_of

CHUNK = 2**25
"""The most logits that are made at once: 134 MB in float32, of which the backward pass holds a few copies."""
_FUSED_GAIN = 8
"""A compiled loss on a GPU makes no such copies, and keeps the logits in 16 bits. It takes this many times more."""


class SampleLosses:
    """Computes a batch's losses. It is made from the model itself, and called with whatever wraps it, such as DDP."""

    def __init__(self, model: Any) -> None:
        self._model = unwrapped(model)
        self._flash = "flash" in attention_of(self._model.config.get_text_config())

    def __call__(self, wrapped: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss and the supervised tokens of each sample, in the order of the batch's keys.

        In training each token also bears the router's loss, so their mean is the loss that transformers gives.
        """
        losses, tokens, router = self.apart(wrapped, batch)
        return losses + router * tokens, tokens

    def apart(self, wrapped: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's summed cross-entropy and supervised tokens, and the loss of a mixture of experts' router."""
        losses, router = self._forward_pass(wrapped, batch)
        places, owners = batch.prepared["loss_places"], batch.prepared["loss_samples"]
        counted = batch.labels.flatten().index_select(0, places) != IGNORE
        samples = sum(len(row) or 1 for row in batch.lengths)
        tokens = owners.new_zeros(samples).index_add(0, owners, counted.long())
        return losses.new_zeros(samples).index_add(0, owners, losses), tokens, router

    def of_tokens(self, wrapped: Any, batch: Batch) -> Tensor:
        """The loss of each supervised token. `loss_places` and `loss_samples` in `batch.prepared` say which it is."""
        return self._forward_pass(wrapped, batch)[0]

    def _forward_pass(self, wrapped: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        batch.follow_labels()
        dtype, fast = self._model.dtype, getattr(self._model, "fast_path", None)
        if fast and fast.flat:
            inputs, places = flat_row(batch, dtype, fast.graphs_up_to)
        else:
            inputs, places = batch.model_inputs(dtype, flash_attention=self._flash), batch.prepared["loss_places"]
        if fast and fast.flat_tower:
            inputs |= batch.layout.tower_inputs(batch.token_rows(batch.images))
        labels = inputs.pop("labels").flatten()
        forward = _TokenLosses(self._model, places - 1, labels.index_select(0, places), len(labels), fast)
        # Inside the model's own call, where FSDP has gathered the head, and sees the losses as the output.
        with forward_replaced(self._model, forward):
            return wrapped(**inputs | {"use_cache": False})


class _TokenLosses:
    """One forward pass of a model that gives the loss of each target, and makes logits for no other position."""

    def __init__(self, model: Any, places: Tensor, targets: Tensor, positions: int, fast: FastPath | None) -> None:
        """`places` tells which of the batch's `positions`, row after row, predicts each target."""
        self._forward, self._places, self._targets, self._positions = model.forward, places, targets, positions
        self._head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        self._body = getattr(model, "base_model", model)
        self._losses = fast.token_losses if fast else token_losses
        fused = bool(fast and fast.compiler) and targets.is_cuda
        self._chunk = max(1, CHUNK * (_FUSED_GAIN if fused else 1) // getattr(self._head, "out_features", 1))
        self._body_output: object = None
        self._states: Tensor | None = None
        self._in_chunks = False
        self._router_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)

    def __call__(self, **inputs: Any) -> tuple[Tensor, Tensor]:
        """The targets' losses, and the router's. That depends on the whole batch, so evaluation leaves it out."""
        with ExitStack() as hooks:
            if self._head is not None:
                hooks.enter_context(self._body.register_forward_hook(self._after_body))
                hooks.enter_context(self._head.register_forward_pre_hook(self._before_head))
            output = self._forward(**inputs)
        losses, imbalance = self._of_targets(output.logits, inputs), getattr(output, "aux_loss", None)
        if isinstance(imbalance, Tensor) and torch.is_grad_enabled():
            return losses, imbalance * self._router_weight
        return losses, losses.new_zeros(())

    def _of_targets(self, logits: Tensor, inputs: dict[str, Any]) -> Tensor:
        if self._states is None:  # The model has no head that it calls as a module.
            return self._losses(self._supervised(logits), self._targets)
        if not self._in_chunks:
            return self._losses(logits[0], self._targets)

        def losses(logits: Tensor, targets: Tensor) -> Tensor:
            # Only the model's `forward` knows what it does to its head's output, such as scaling or soft-capping it.
            # So it runs again, with its body and its head giving ready results.
            with (
                forward_replaced(self._body, lambda *_, **__: self._body_output),
                forward_replaced(self._head, lambda *_: logits[None]),
            ):
                finished = self._forward(**inputs).logits
            return self._losses(finished[0], targets)

        return chunked_losses(self._states, self._targets, self._head, losses, self._chunk)

    def _after_body(self, body: torch.nn.Module, arguments: object, output: object) -> None:
        self._body_output = output

    def _before_head(self, head: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
        """The head gets the supervised positions. Where they are too many it gets one, whose logits are not used."""
        self._states = self._supervised(arguments[0])
        self._in_chunks = self._body_output is not None and len(self._states) > self._chunk
        return self._states[None, :1] if self._in_chunks else self._states[None]

    def _supervised(self, values: Tensor) -> Tensor:
        flat = values.flatten(0, -2)
        if len(flat) != self._positions:
            raise ConfigError(
                f"the model made {len(flat)} positions of a batch's {self._positions} tokens, so the labels do not "
                "line up. Use a model that adds no tokens of its own, or compute the loss in your own loop."
            )
        return flat.index_select(0, self._places)


def trainable(loss: Tensor, model: torch.nn.Module) -> Tensor:
    """The loss, tied to a weight that trains. It is not when a batch is only text and the language model is frozen."""
    if loss.requires_grad:
        return loss
    return loss + 0 * next(weight for weight in model.parameters() if weight.requires_grad).sum()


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

"""Weigh every supervised token of an optimizer step alike, across ranks and accumulated batches."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from lit_mm.batches.batch import IGNORE
from lit_mm.batches.boxes import BoxBatch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.models.weight_types import local_part
from lit_mm.runtime.torch_private import multiply_all

_SCALE = 256
"""Keeps gradients near their usual size until the step's count is known. A power of two, so it rounds nothing."""


class TokenWeightedLoss(Callback):
    """Add it to a Trainer whose `training_step` returns the batch's mean loss per supervised token.

    Lightning averages those means, which gives a token in a short answer many times the weight of one in a long
    answer. This backpropagates each batch's sum instead, and divides by the step's count before clipping.
    In a batch of preference pairs, it is the pairs that are counted, and in one of boxes the images.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = torch.zeros((), device=pl_module.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch = batch

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        batch = self._batch  # Its labels are counted only now, as a later hook may have edited them.
        tokens = (
            batch.loss_terms() if isinstance(batch, PairBatch | BoxBatch) else (batch.labels[:, 1:] != IGNORE).sum()
        )
        self._step += tokens
        factor = tokens / _SCALE
        loss.register_hook(lambda gradient: (gradient * factor).to(gradient.dtype))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch = None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        _multiply(_gradients(optimizer), self._factor(trainer))

    def _factor(self, trainer: Trainer) -> Tensor:
        """What turns the step's gradients into those of its mean loss. It starts the next step's count."""
        tokens = trainer.strategy.reduce(self._step.clone(), reduce_op="sum").clamp(min=1)
        self._step.zero_()
        return _SCALE * trainer.world_size * trainer.accumulate_grad_batches / tokens


class WeightedAndClipped(TokenWeightedLoss):
    """Also clips the gradients' norm, for a module that leaves that to it. It reads them once and writes them once."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and optimizer.defaults.get("fused"):  # Lightning has unscaled those of any other.
            scaler.unscale_(optimizer)
        gradients, factor = _gradients(optimizer), self._factor(trainer)
        norm = get_total_norm(gradients)
        pl_module.gradient_norm = norm = factor * (norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
            factor = factor * (trainer.gradient_clip_val / (norm + 1e-6)).clamp(max=1)
        _multiply(gradients, factor)


def _gradients(optimizer: Any) -> list[Tensor]:
    return [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


@torch.no_grad()
def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    if gradients:
        multiply_all([local_part(gradient) for gradient in gradients], factor)

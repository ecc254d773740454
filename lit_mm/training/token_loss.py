"""Weigh every supervised token of an optimizer step alike, across ranks and accumulated batches."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_mm.batches.batch import IGNORE
from lit_mm.batches.pairs.batch import PairBatch

_SCALE = 256
"""Keeps gradients near their usual size until the step's count is known. A power of two, so it rounds nothing."""


class TokenWeightedLoss(Callback):
    """Add it to a Trainer whose `training_step` returns the batch's mean loss per supervised token.

    Lightning averages those means, which gives a token in a short answer many times the weight of one in a long
    answer. This backpropagates each batch's sum instead, and divides by the step's count before clipping.
    In a batch of preference pairs, it is the pairs that are counted.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = torch.zeros((), device=pl_module.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch = batch

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        batch = self._batch  # Its labels are counted only now, as a later hook may have edited them.
        tokens = batch.loss_terms() if isinstance(batch, PairBatch) else (batch.labels[:, 1:] != IGNORE).sum()
        self._step += tokens
        factor = tokens / _SCALE
        loss.register_hook(lambda gradient: (gradient * factor).to(gradient.dtype))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch = None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        tokens = trainer.strategy.reduce(self._step.clone(), reduce_op="sum").clamp(min=1)
        factor = _SCALE * trainer.world_size * trainer.accumulate_grad_batches / tokens
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad.mul_(factor)
        self._step.zero_()

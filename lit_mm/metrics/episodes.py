"""The accuracy of N-way episodes, with its 95% interval."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_mm.batches.episodes.batch import EpisodeBatch
from lit_mm.errors import ConfigError

_NORMAL_95 = 1.96


class EpisodeAccuracy(Metric):
    """`accuracy` is the mean over episodes, and `accuracy_ci95` 1.96 standard errors of it, as papers give them.

    metric.update(logits, batch)
    """

    full_state_update = False
    higher_is_better = True
    count: Tensor
    total: Tensor
    squares: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("count", "total", "squares"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, batch: EpisodeBatch) -> None:
        """`predictions` are logits (B, Q, N) or labels (B, Q). A filler counts for nothing."""
        labels = predictions.argmax(-1) if predictions.is_floating_point() else predictions
        if labels.shape != batch.query_labels.shape:
            raise ConfigError(
                f"the predictions have the shape {tuple(predictions.shape)}. Pass whole-number labels of the shape "
                f"{tuple(batch.query_labels.shape)}, or logits with one more axis for the ways."
            )
        if batch.weight:
            accuracies = (labels == batch.query_labels.to(labels.device)).to(self.total).mean(1)
            self.count += len(accuracies)
            self.total += accuracies.sum()
            self.squares += accuracies.square().sum()

    def compute(self) -> dict[str, Tensor]:
        """`accuracy` and `accuracy_ci95`. With one episode, the interval is NaN."""
        mean = self.total / self.count
        variance = (self.squares - self.total * mean).clamp(min=0) / (self.count - 1)
        return {"accuracy": mean, "accuracy_ci95": _NORMAL_95 * (variance / self.count).sqrt()}

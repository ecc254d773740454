"""A metric that is one sum over another."""

from collections.abc import Sequence
from typing import Any

import torch
from torchmetrics import Metric

from lit_mm.results import Prediction, Target


class MeanScore(Metric):
    """The mean of `score` over the samples. Subclass it for a metric of your own."""

    full_state_update = False
    total: torch.Tensor
    count: torch.Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def score(self, prediction: Prediction, target: Target) -> float:
        """The score of one sample."""
        raise NotImplementedError

    def weight(self, target: Target) -> float:
        """What the sample adds to the divisor."""
        return 1.0

    def update(self, predictions: Sequence[Prediction | str], targets: Sequence[Target]) -> None:
        said = (Prediction(item) if isinstance(item, str) else item for item in predictions)
        self.total += sum(float(self.score(*pair)) for pair in zip(said, targets, strict=True))
        self.count += sum(map(self.weight, targets))

    def compute(self) -> torch.Tensor:
        return self.total / self.count.clamp(min=1)

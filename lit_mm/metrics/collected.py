"""A metric that needs all samples at once."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lit_mm.results import Prediction, Target


class Collected(Metric):
    """Keeps a JSON record per sample, as bytes, which is what torchmetrics can gather across ranks."""

    full_state_update = False
    records: list[torch.Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("records", [], dist_reduce_fx="cat")

    def record(self, prediction: Prediction, target: Target) -> Any:
        raise NotImplementedError

    def summarise(self, records: list[Any]) -> dict[str, float]:
        """Named scores. The records come in the order of their keys, however they were spread over ranks."""
        raise NotImplementedError

    def of_each(self, records: list[Any]) -> list[dict[str, float]]:
        """Each sample's own scores. By default it has none."""
        return [{} for _ in records]

    def update(self, predictions: Sequence[Prediction | str], targets: Sequence[Target]) -> None:
        lines = [
            json.dumps([target.key, self.record(Prediction(item) if isinstance(item, str) else item, target)])
            for item, target in zip(predictions, targets, strict=True)
        ]
        self.records.append(
            torch.frombuffer(bytearray("\n".join([*lines, " "]).encode()), dtype=torch.uint8).to(self.device)
        )

    def compute(self) -> dict[str, torch.Tensor]:
        text = dim_zero_cat(self.records).cpu().numpy().tobytes() if len(self.records) else b""
        keyed = [json.loads(line) for line in text.splitlines() if line.strip()]
        keyed.sort(key=lambda pair: (len(pair[0]), pair[0]))  # Numeric ids in numeric order.
        scores = self.summarise([record for _, record in keyed])
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}

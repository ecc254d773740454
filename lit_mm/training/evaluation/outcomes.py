"""What an evaluation keeps of each sample."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from lit_mm.metrics.slices import merged, whole_target
from lit_mm.pipeline.datasets import Dataset
from lit_mm.results import Prediction, Target


@dataclass(frozen=True)
class Outcome:
    """What became of one sample in an evaluation."""

    order: int
    """Its place in its entry."""
    target: Target
    loss: float = 0.0
    """Summed over its supervised tokens."""
    tokens: int = 0
    prediction: Prediction | None = None
    error: str | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    """Its own, such as a pair's margin. The entry's score of that name is their mean, unless a metric gives one."""
    scoring: Mapping[str, object] = field(default_factory=dict)
    """By metric, how it counts in the entry's score."""


def by_image(dataset: Dataset, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """The outcomes, which are in order, with one for all the windows of an image."""
    if not dataset.config.slices:
        return iter(outcomes)
    images = groupby(outcomes, lambda outcome: int(dataset.rows[outcome.order]))
    return (_of_image(f"{dataset.name}/{dataset.index.key(row)}", list(windows)) for row, windows in images)


def _of_image(key: str, windows: Sequence[Outcome]) -> Outcome:
    if errors := [item.error for item in windows if item.error is not None]:
        return Outcome(windows[0].order, Target(key), error=errors[0])
    answered = [(item.prediction, item.target) for item in windows if item.prediction]
    loss, tokens = math.fsum(item.loss for item in windows), sum(item.tokens for item in windows)
    said = merged(answered) if answered else None
    return Outcome(windows[0].order, whole_target(windows[0].target), loss, tokens, said)

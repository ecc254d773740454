"""Gather the outcomes of an evaluation from all ranks once, and score them."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from torchmetrics import MetricCollection

from lit_mm.metrics import scores_of_each
from lit_mm.results import Prediction, Target
from lit_mm.runtime.ranks import from_each_rank


@dataclass(frozen=True)
class Outcome:
    """What became of one sample."""

    order: int
    """Its place in its entry."""
    target: Target
    loss: float = 0.0
    """Summed over its supervised tokens."""
    tokens: int = 0
    prediction: Prediction | None = None
    truncated: bool = False
    error: str | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    """Its own, such as a pair's margin. The entry's score of that name is their mean, unless a metric gives one."""


def in_order(own: list[Outcome]) -> list[Outcome]:
    """The outcomes of all ranks, in the order of their entry."""
    return sorted(chain(*from_each_rank(own, by_host=False)), key=lambda outcome: outcome.order)


def score(outcomes: Sequence[Outcome], new_metrics: Callable[[], MetricCollection]) -> dict[str, float]:
    """The entry's scores, and again for each `report_by` group as `METRIC/GROUP`."""
    good = [outcome for outcome in outcomes if outcome.error is None]
    scores = _scores(good, new_metrics())
    for group in sorted({outcome.target.group for outcome in good if outcome.target.group is not None}):
        part = [outcome for outcome in good if outcome.target.group == group]
        scores |= {f"{name}/{group}": value for name, value in _scores(part, new_metrics()).items() if "/" not in name}
    scores |= {"bad_samples": len(outcomes) - len(good), "truncated": sum(outcome.truncated for outcome in good)}
    if predictions := [outcome.prediction for outcome in good if outcome.prediction]:
        scores["reached_max_new_tokens"] = sum(not item.finished for item in predictions) / len(predictions)
        if any(outcome.target.objects for outcome in good):
            scores["unparsed"] = sum(not item.parsed for item in predictions) / len(predictions)
    return scores


def _scores(outcomes: Sequence[Outcome], metrics: MetricCollection) -> dict[str, float]:
    scores: dict[str, float] = {}
    if tokens := sum(outcome.tokens for outcome in outcomes):
        scores["loss"] = math.fsum(outcome.loss for outcome in outcomes) / tokens
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome.scores):
        scores[name] = statistics.fmean(outcome.scores[name] for outcome in outcomes if name in outcome.scores)
    if len(metrics) and (generated := [outcome for outcome in outcomes if outcome.prediction]):
        for metric in metrics.values():
            metric.distributed_available_fn = lambda: False  # The outcomes are those of all ranks already.
        metrics.update([outcome.prediction for outcome in generated], [outcome.target for outcome in generated])
        scores |= {name: float(value) for name, value in metrics.compute().items()}
    return {**scores, "samples": len(outcomes)}


def with_own_scores(outcomes: Sequence[Outcome], metrics: MetricCollection) -> list[Outcome]:
    predictions = [outcome.prediction for outcome in outcomes if outcome.prediction]
    found = iter(scores_of_each(metrics, predictions, [outcome.target for outcome in outcomes if outcome.prediction]))
    return [replace(item, scores={**item.scores, **next(found)}) if item.prediction else item for item in outcomes]

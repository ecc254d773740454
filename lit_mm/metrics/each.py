"""Each sample's own scores, under the metrics of its entry."""

from collections.abc import Sequence

from torchmetrics import MetricCollection

from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target


def scores_of_each(
    metrics: MetricCollection, predictions: Sequence[Prediction], targets: Sequence[Target]
) -> list[dict[str, float]]:
    """`metrics` must be new. One that is no `MeanScore` may mean nothing for a single sample, so it has to offer it."""
    scores: list[dict[str, float]] = [{} for _ in predictions]
    for name, metric in metrics.items():
        if isinstance(metric, MeanScore):
            found = [{name: _alone(metric, *pair)} for pair in zip(predictions, targets, strict=True)]
        elif isinstance(metric, Collected):
            found = metric.of_each([metric.record(*pair) for pair in zip(predictions, targets, strict=True)])
        else:
            continue
        for own, more in zip(scores, found, strict=True):
            own |= more
    return scores


def _alone(metric: MeanScore, prediction: Prediction, target: Target) -> float:
    metric.distributed_available_fn = lambda: False
    metric.reset()
    metric.update([prediction], [target])
    return float(metric.compute())

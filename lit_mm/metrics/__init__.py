"""Metrics of generated text. Each is a torchmetrics class with `update(predictions, targets)`."""

from collections.abc import Sequence
from typing import Any

from torchmetrics import Metric, MetricCollection

from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy
from lit_mm.metrics.boxes import BoxF1, Iou, IouAccuracy, MeanAveragePrecision
from lit_mm.metrics.captions import Bleu4, CiderD, RougeL
from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.metrics.reading import CharacterErrorRate, FieldF1, WordErrorRate
from lit_mm.results import TROUBLES, Prediction, Target
from lit_mm.runtime import components

METRICS: dict[str, type[Metric]] = {
    "accuracy": Accuracy,
    "exact_match": ExactMatch,
    "vqa_accuracy": VqaAccuracy,
    "anls": Anls,
    "bleu4": Bleu4,
    "rouge_l": RougeL,
    "cider": CiderD,
    "iou": Iou,
    "iou_accuracy": IouAccuracy,
    "box_f1": BoxF1,
    "map": MeanAveragePrecision,
    "cer": CharacterErrorRate,
    "wer": WordErrorRate,
    "field_f1": FieldF1,
}


def build_metrics(specs: Sequence[components.Spec], novel: Sequence[str] = ()) -> MetricCollection:
    """New metrics, by their short names. Those that score the `novel` categories apart are told which they are."""
    named = {}
    for spec in specs:
        components.check_spec("each of `metrics`", spec, METRICS)
        metric = components.build(spec, METRICS, "metric", novel=novel)
        named[components.name_of(spec).rpartition(".")[2]] = metric.clone() if components.is_built(spec) else metric
    return MetricCollection(named, compute_groups=False)


def higher_is_better(score: str, metrics: MetricCollection) -> bool | None:
    """Of one of an entry's scores, such as `loss/novel` or `map_50`. None where none of its `metrics` says."""
    name = score.partition("/")[0]
    if name in ("loss", *TROUBLES):
        return False
    if name == "valid_json":
        return True
    sources = [metric for own, metric in metrics.items() if name == own]
    sources = sources or [metric for own, metric in metrics.items() if name.startswith(f"{own}_")]
    # A metric that gives several scores may name them as it likes.
    ways = {metric.higher_is_better for metric in sources or metrics.values()}
    return ways.pop() if len(ways) == 1 else None


def scores_of_each(
    metrics: MetricCollection, predictions: Sequence[Prediction], targets: Sequence[Target]
) -> list[dict[str, float]]:
    """Each sample's own scores, under `metrics` that must be new.

    A metric that is no `MeanScore` may mean nothing for a single sample, so it has to offer such scores.
    """
    scores: list[dict[str, float]] = [{} for _ in predictions]
    for name, metric in metrics.items():
        if isinstance(metric, MeanScore):
            found = [{name: score_alone(name, metric, *pair)} for pair in zip(predictions, targets, strict=True)]
        elif isinstance(metric, Collected):
            found = metric.of_each([metric.record(*pair) for pair in zip(predictions, targets, strict=True)])
        else:
            continue
        for own, more in zip(scores, found, strict=True):
            own |= more
    return scores


def scoring_of(metrics: MetricCollection, target: Target) -> dict[str, Any]:
    """What a sample's own scores do not tell of their part in the entry's, by metric: a weight, or `map`'s options."""
    scoring: dict[str, Any] = {}
    for name, metric in metrics.items():
        if isinstance(metric, MeanAveragePrecision):
            options = {"max_boxes": metric.max_boxes, "confidences": metric.confidences}
            scoring["map"] = {"novel": sorted(metric.novel), **options}
        elif isinstance(metric, MeanScore) and (weight := metric.weight(target)) != 1:
            scoring[name] = {"weight": weight}
    return scoring


def score_alone(name: str, metric: Metric, prediction: Prediction, target: Target) -> float:
    """The score of one sample. Of several scores it is the one with the metric's `name`, or else the first."""
    own = type(metric)
    if isinstance(metric, MeanScore) and own.update is MeanScore.update and own.compute is MeanScore.compute:
        return float(metric.score(prediction, target)) / max(metric.weight(target), 1)  # Tensors would take longer.
    metric.distributed_available_fn = lambda: False
    metric.reset()
    metric.update([prediction], [target])
    scores = metric.compute()
    return float(scores.get(name, next(iter(scores.values()))) if isinstance(scores, dict) else scores)

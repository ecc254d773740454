"""Metrics of generated text. Each is a torchmetrics class with `update(predictions, targets)`."""

from collections.abc import Sequence

from torchmetrics import Metric, MetricCollection

from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy
from lit_mm.metrics.boxes import IouAccuracy, MeanAveragePrecision
from lit_mm.metrics.captions import Bleu4, CiderD, RougeL
from lit_mm.metrics.reading import CharacterErrorRate, FieldF1, WordErrorRate
from lit_mm.runtime import components

METRICS: dict[str, type[Metric]] = {
    "accuracy": Accuracy,
    "exact_match": ExactMatch,
    "vqa_accuracy": VqaAccuracy,
    "anls": Anls,
    "bleu4": Bleu4,
    "rouge_l": RougeL,
    "cider": CiderD,
    "iou_accuracy": IouAccuracy,
    "map": MeanAveragePrecision,
    "cer": CharacterErrorRate,
    "wer": WordErrorRate,
    "field_f1": FieldF1,
}
_COSTS = ("loss", "bad_samples", "truncated", "reached_max_new_tokens", "unparsed")
"""What an entry reports beside its metrics, and is better off with less of."""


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
    if name in _COSTS:
        return False
    sources = [metric for own, metric in metrics.items() if name == own]
    sources = sources or [metric for own, metric in metrics.items() if name.startswith(f"{own}_")]
    # A metric that gives several scores may name them as it likes.
    ways = {metric.higher_is_better for metric in sources or metrics.values()}
    return ways.pop() if len(ways) == 1 else None

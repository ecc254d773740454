"""Metrics of generated text. Each is a torchmetrics class with `update(predictions, targets)`."""

from typing import Any

from torchmetrics import MetricCollection

from lit_mm import components
from lit_mm.entries.entry import Entry
from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy
from lit_mm.metrics.boxes import IouAccuracy, MeanAveragePrecision
from lit_mm.metrics.captions import Bleu4, CiderD, RougeL
from lit_mm.metrics.reading import CharacterErrorRate, FieldF1, WordErrorRate

METRICS: dict[str, Any] = {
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


def metrics_for(entry: Entry) -> MetricCollection:
    specs = entry.dataset.config.metrics
    named = {}
    for spec in getattr(entry.task, "metrics", ()) if specs is None else specs:
        metric = components.build(spec, METRICS, "metric", novel=entry.dataset.novel)
        named[components.name_of(spec).rpartition(".")[2]] = metric.clone() if metric is spec else metric
    return MetricCollection(named, compute_groups=False)

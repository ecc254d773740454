"""Metrics of generated text. Each is a torchmetrics class with `update(predictions, targets)`."""

from typing import Any

from torchmetrics import MetricCollection

from lit_mm import components
from lit_mm.entries.entry import Entry
from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy

METRICS: dict[str, Any] = {"accuracy": Accuracy, "exact_match": ExactMatch, "vqa_accuracy": VqaAccuracy, "anls": Anls}


def metrics_for(entry: Entry) -> MetricCollection:
    specs = entry.dataset.config.metrics
    named = {}
    for spec in getattr(entry.task, "metrics", ()) if specs is None else specs:
        metric = components.build(spec, METRICS, "metric")
        named[components.name_of(spec).rpartition(".")[2]] = metric.clone() if metric is spec else metric
    return MetricCollection(named, compute_groups=False)

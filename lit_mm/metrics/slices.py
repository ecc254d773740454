"""Merge the predictions for an image's windows, and score them on the whole image."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torchmetrics import Metric, MetricCollection

from lit_mm.batches.boxes import SURE, counted
from lit_mm.boxes import longer_side
from lit_mm.metrics.boxes import overlaps
from lit_mm.metrics.collected import Collected
from lit_mm.results import Prediction, Target
from lit_mm.samples import Object

_SAME = 0.6
"""The least IoU of two windows' boxes of one object."""


def _image_key(target: Target) -> str:
    return target.key.rpartition("#w")[0] if target.window else target.key


def whole_target(first: Target) -> Target:
    """From the target of an image's first window."""
    if not (first.window and first.window.truth):
        return first
    objects, checked = first.window.truth
    return replace(first, key=_image_key(first), answers=(), objects=objects, checked=checked, window=None)


def merged(answered: Sequence[tuple[Prediction, Target]]) -> Prediction:
    """Of one image. A box that its window cuts is dropped, as another window shows that object whole."""
    if not answered[0][1].window:
        return answered[0][0]
    by_category = defaultdict[str, list[tuple[float, int, Object]]](list)
    for number, (said, target) in enumerate(answered):
        for item, confidence in zip(said.objects, said.confidences or [1.0] * len(said.objects), strict=True):
            if item.box and target.window and target.window.answers_for(item.box):
                by_category[item.category.casefold()].append((confidence, number, item))
    kept = sorted((pair for own in by_category.values() for pair in _distinct(own)), key=lambda pair: -pair[0])
    sure, texts = [item for confidence, item in kept if confidence >= SURE], [said.text for said, _ in answered]
    return Prediction(
        "\n".join(texts) if answered[0][1].prompt else counted(sure),
        tuple(item for _, item in kept),
        finished=all(said.finished for said, _ in answered),
        parsed=all(said.parsed for said, _ in answered),
        looped=any(said.looped for said, _ in answered),
        confidences=tuple(confidence for confidence, _ in kept) * any(said.confidences for said, _ in answered),
    )


def _distinct(found: list[tuple[float, int, Object]]) -> list[tuple[float, Object]]:
    """The surest box stays, and takes the place of at most one in each other window: true objects overlap too."""
    found = sorted(found, key=lambda guess: (-guess[0], -guess[1]))  # Of equals, that of a smaller window is first.
    confidences, windows, objects = zip(*found, strict=True)
    shapes = np.array([item.shape for item in objects] if all(i.quad for i in objects) else [i.box for i in objects])
    xs, ys, reach = shapes[:, 0::2].mean(axis=1), shapes[:, 1::2].mean(axis=1), [longer_side(i.box) for i in objects]
    is_open, kept = np.ones(len(found), bool), []
    for at in range(len(found)):
        if is_open[at]:
            kept.append((confidences[at], objects[at]))
            near = np.flatnonzero(is_open & (abs(xs - xs[at]) + abs(ys - ys[at]) <= reach[at]))
            ious = zip(near, overlaps(shapes[[at]], shapes[near])[0], strict=True)
            alike = sorted((iou * confidences[other], other) for other, iou in ious if iou >= _SAME)
            best = {windows[other]: int(other) for _, other in alike}
            is_open[list((best | {windows[at]: at}).values())] = False
    return kept


class OnWholeImages(Collected):
    """A metric of an entry with `slices`. It merges at the end, as an image's windows may be on several ranks."""

    def __init__(self, name: str, metric: Metric) -> None:
        super().__init__()
        self.name, self.metric = name, metric

    def record(self, prediction: Prediction, target: Target) -> str:
        return pickle.dumps((prediction, target)).hex()

    def summarise(self, records: list[str]) -> dict[str, float]:
        images = defaultdict[str, list[tuple[Prediction, Target]]](list)
        for said, target in (pickle.loads(bytes.fromhex(record)) for record in records):
            images[_image_key(target)].append((said, target))
        metrics = MetricCollection({self.name: self.metric.clone()})
        metrics[self.name].distributed_available_fn = lambda: False  # The records are those of all ranks already.
        for windows in images.values():
            metrics.update([merged(windows)], [whole_target(windows[0][1])])
        return {name: float(value) for name, value in metrics.compute().items()}

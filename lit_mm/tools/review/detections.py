"""Rank the images of a detector's entry, by its loss or by how firmly it disagrees with a label."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from lit_mm.batches.boxes import BoxBatch, BoxedImage, BoxProducer, counted
from lit_mm.boxes import iou
from lit_mm.models.detector import Detector
from lit_mm.models.detector_pass import detections
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Prediction
from lit_mm.samples import Object
from lit_mm.sources.headers import measure
from lit_mm.tools.review.judges import Judge, Place
from lit_mm.tools.review.records import ReviewedSample, ShownBox, worst_if_nan


class Detections(Judge[BoxedImage, tuple[Prediction, float]]):
    """With `every_label`, a true box is suspect as far as no predicted box of its category backs it."""

    def __init__(self, entry: OpenEntry, every_label: bool, recipe: Detector) -> None:
        super().__init__(ranked_by="suspicion" if every_label else "loss")
        self._dataset, self._producer = entry.dataset, cast(BoxProducer, entry.producer)
        self._every_label, self._recipe = every_label, recipe

    def rows(self, number: int) -> list[BoxedImage]:
        return [self._producer.render(self._producer.plan(self._dataset.visit(number)))]

    def _collated(self, rows: Iterable[BoxedImage]) -> BoxBatch:
        return self._producer.collate([[row] for row in rows], (), 1)

    def score(self, model: Any, rows: Sequence[BoxedImage]) -> list[tuple[Prediction, float]]:
        return detections(self._recipe, model, self._collated(rows).to(model.device), with_loss=True)

    def sample(
        self, number: int, scored: Sequence[tuple[BoxedImage, tuple[Prediction, float]]]
    ) -> tuple[ReviewedSample, Place]:
        ((row, (said, loss)),) = scored
        listed = measure(self._dataset.index[int(self._dataset.rows[number])])
        boxes = tuple(
            ShownBox(item.category, item.box, item.quad, item.ignored, suspicion=self._suspicion(item, said), number=at)
            for at, item in enumerate(listed.objects)
            if item.box and item in row.target.objects
        )
        worst = max((box.suspicion or 0.0 for box in boxes), default=0.0)
        reviewed = ReviewedSample(
            key=row.target.key,
            badness=worst if self._every_label else worst_if_nan(loss),
            truths=(counted(row.target.objects),),
            loss=loss,
            categories=tuple(sorted({box.category for box in boxes} - {""})),
            group=row.target.group,
            images=(listed.image,),
            true_boxes=boxes,
        )
        return reviewed, (0, 0)

    def _suspicion(self, true: Object, said: Prediction) -> float | None:
        """From 0, where a sure box lies exactly on it, to 1."""
        if not self._every_label or true.ignored or not true.box:
            return None
        pairs = zip(said.objects, said.confidences, strict=True)
        backing = (
            sure * iou(item.box, true.box) for item, sure in pairs if item.box and item.category == true.category
        )
        return 1 - max(backing, default=0.0)

    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> BoxBatch:
        return self._collated(self.rows(number)[0] for number, _ in chosen)

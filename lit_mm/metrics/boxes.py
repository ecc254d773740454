"""Scores for boxes, in pixels of the original image. They are scored as oriented where the answer is."""

import contextlib
import io
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target
from lit_mm.runtime.validation import Count, Flag, Share, checked
from lit_mm.samples import Box, Object, Polygon, hull
from lit_mm.vision.geometry import clip, signed_area

_NEAR = 0.1
"""From this IoU on, a box is a guess at a true one. If a crowd excused those, a blind grid would score well."""


def overlaps(said: NDArray[np.float64], true: NDArray[np.float64], crowd: Sequence[bool] = ()) -> NDArray[np.float64]:
    """The IoU of each pair, or for a crowd the share of the said box in it. A row has 4 numbers, or 8 if oriented."""
    from pycocotools import mask

    def xywh(shapes: NDArray[np.float64]) -> NDArray[np.float64]:
        points = [shapes[:, at : at + 2] for at in range(0, shapes.shape[1], 2)]
        return np.hstack([np.min(points, axis=0), np.ptp(points, axis=0)]).astype(float)

    crowds = np.array(crowd or np.zeros(len(true)), np.uint8)
    found: NDArray[np.float64] = mask.iou(xywh(said), xywh(true), crowds)
    for row, column in np.argwhere(found) if said.shape[1] == 8 else ():
        # OpenCV's own intersection goes wrong where edges nearly coincide.
        ours, theirs = _convex(said[row]), _convex(true[column])
        shared, own, other = (abs(signed_area(shape)) for shape in (clip(ours, theirs), ours, theirs))
        found[row, column] = own and other and shared / (own if crowds[column] else own + other - shared)
    return found


def _convex(quad: NDArray[np.float64]) -> Polygon:
    """A model may write the corners in any order."""
    return tuple(cv2.convexHull(quad.reshape(4, 2).astype(np.float32)).ravel().tolist())


def _scored_shape(item: Object, target: Target) -> Polygon | None:
    return item.shape if target.oriented else item.box


def _first_iou(prediction: Prediction, target: Target) -> float | None:
    """None where either side has no box."""
    sides = prediction.objects[:1], target.objects
    said, true = ([_scored_shape(item, target) for item in side if item.box] for side in sides)
    return float(overlaps(np.array(said), np.array(true)).max()) if said and true else None


class Iou(MeanScore):
    """The intersection over union of the answer's first box and the true one."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        return _first_iou(prediction, target) or 0.0


class IouAccuracy(Iou):
    """The answer's first box overlaps the true one by at least `threshold`."""

    @checked
    def __init__(self, threshold: Share = 0.5, **options: Any) -> None:
        """The share of answers whose box is right.

        Args:
            threshold: The least intersection over union of a right box, in pixels of the original image.
        """
        super().__init__(**options)
        self.threshold = threshold

    def score(self, prediction: Prediction, target: Target) -> float:
        iou = _first_iou(prediction, target)
        return float(iou is not None and iou >= self.threshold)


class BoxF1(MeanScore):
    """F1 of an answer's boxes, paired off with the true ones of their category. A pair counts as much as its IoU."""

    higher_is_better = True

    @checked
    def __init__(self, threshold: Share = 0.5, **options: Any) -> None:
        """Each box that pairs with none lowers it, unless it lies on a crowd or difficult object and near no other.

        Args:
            threshold: The least intersection over union of a pair.
        """
        super().__init__(**options)
        self.threshold = threshold

    def score(self, prediction: Prediction, target: Target) -> float:
        true = [item for item in true_objects(prediction, target) if item.box]
        counts = np.array([not (item.crowd or item.difficult) for item in true], bool)
        if not (true and prediction.objects):
            return float(not (counts.any() or prediction.objects or prediction.points))
        shapes = (np.array([_scored_shape(item, target) for item in side]) for side in (prediction.objects, true))
        found = overlaps(next(shapes), next(shapes), [item.crowd for item in true])
        names = np.array([name for name, _, _ in detections(prediction, target)])[:, None]
        any_category = [item.crowd and not item.category for item in true]
        found *= (names == [item.category.casefold() for item in true]) | any_category
        is_guess = (found[:, counts] >= _NEAR).any(axis=1)
        found *= found >= self.threshold
        rows, columns = linear_sum_assignment(found[:, counts], maximize=True)
        paired = found[:, counts][rows, columns]
        is_paired = np.isin(np.arange(len(found)), rows[paired > 0])
        excused = found[:, ~counts].any(axis=1) & ~is_guess & ~is_paired
        boxes = counts.sum() + (~excused).sum()
        return float(2 * paired.sum() / boxes) if boxes else 1.0


def detections(prediction: Prediction, target: Target) -> list[tuple[str, Box | None, float]]:
    """Folded category, box and confidence. Without a label a box has the one category that was asked about."""
    only = target.categories[0] if len(target.categories) == 1 else ""
    scores = prediction.confidences or [1.0] * len(prediction.objects)
    pairs = zip(prediction.objects, scores, strict=True)
    return [((item.category or only).casefold(), item.box, score) for item, score in pairs]


def true_objects(prediction: Prediction, target: Target) -> tuple[Object, ...]:
    """With a crowd over the predicted boxes of each unchecked category, which excuses those that match nothing."""
    if target.checked is None:
        return target.objects
    checked, spans = {"", *map(str.casefold, target.checked)}, defaultdict[str, Polygon](tuple)
    for name, box, _ in detections(prediction, target):
        if box and name not in checked:
            spans[name] += box
    return *target.objects, *(Object(name, hull(span), crowd=True) for name, span in spans.items())


def coco_shape(box: Box, crowd: bool = False, difficult: bool = False) -> dict[str, object]:
    """An area out of range has pycocotools ignore a difficult object without taking it for a crowd."""
    x0, y0, x1, y1 = box
    return {
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": -1 if difficult else (x1 - x0) * (y1 - y0),
        "iscrowd": int(crowd),
    }


class MeanAveragePrecision(Collected):
    """COCO's mAP by pycocotools, as `map` and `map_50`, and each category's AP as in `map_50/CATEGORY`.

    Boxes are ranked by their confidences; one that has none scores 1.
    """

    higher_is_better = True

    @checked
    def __init__(
        self, novel: Collection[str] = (), max_boxes: Count | None = None, confidences: Flag = True, **options: Any
    ) -> None:
        """`novel` names the categories to score apart.

        Args:
            max_boxes: Score only so many of an answer's boxes of one category. COCO's own script takes 100.
            confidences: Rank the boxes by their confidences. False gives every box the score 1.
        """
        super().__init__(**options)
        self.max_boxes, self.confidences = max_boxes, confidences
        self.novel = {name.casefold() for name in novel}

    def record(self, prediction: Prediction, target: Target) -> Any:
        found = detections(prediction if self.confidences else replace(prediction, confidences=()), target)
        pairs, truth = zip(found, prediction.objects, strict=True), true_objects(prediction, target)
        said = [[name, _scored_shape(item, target), score] for (name, _, score), item in pairs]
        return said, [[item.category, _scored_shape(item, target), item.crowd, item.difficult] for item in truth]

    def summarise(self, records: list[Any]) -> dict[str, float]:
        counted = self._counted(_by_category(records))
        scores = {"map": 0.0, "map_50": 0.0}
        for suffix, names in self.parts(counted).items():
            by_threshold = np.mean([counted[name] for name in names], axis=0)
            scores |= {f"map{suffix}": by_threshold.mean(), f"map_50{suffix}": by_threshold[0]}
        return scores

    def parts(self, categories: Collection[str]) -> dict[str, list[str]]:
        """By the end of a score's name, the categories that it is the mean of."""
        parts = {"": list(categories), **{f"/{name}": [name] for name in categories}}
        if self.novel:
            parts["/base"] = [name for name in categories if name.casefold() not in self.novel]
            parts["/novel"] = [name for name in categories if name.casefold() in self.novel]
        return {suffix: names for suffix, names in parts.items() if names}

    def matches(self, records: list[Any]) -> Iterator[tuple[str, "Matches"]]:
        """For each category that has a true box which counts."""
        for name, images in _by_category(records).items():
            found = _matched(images, self.max_boxes).evalImgs
            if true := [own["image_id"] for own in found for ignored in own["gtIgnore"] if not ignored]:
                order = np.argsort([-score for own in found for score in own["dtScores"]], kind="stable")
                said = np.array([own["image_id"] for own in found for _ in own["dtScores"]], int)
                matched, ignored = (np.hstack([own[key] for own in found]) > 0 for key in ("dtMatches", "dtIgnore"))
                yield name, Matches(true, said[order], (matched & ~ignored)[:, order], ignored[:, order])

    def of_each(self, records: list[Any]) -> list[dict[str, float]]:
        """As if each sample were the whole entry. One without a true box that counts has no score."""
        counted = (list(self._counted(_by_category([record])).values()) for record in records)
        return [
            {"map": float(np.mean(own)), "map_50": float(np.mean(own, axis=0)[0])} if own else {} for own in counted
        ]

    def _counted(self, categories: Mapping[str, Mapping[int, "_Boxes"]]) -> dict[str, NDArray[np.float64]]:
        found = {name: _precisions(images, self.max_boxes) for name, images in categories.items()}
        return {name: values for name, values in found.items() if values[0] >= 0}


class Matches(NamedTuple):
    """Which boxes of one category are right. The predicted ones are in the order of their confidences."""

    true_images: list[int]
    """For each true box that counts, the number of its record."""
    images: NDArray[np.int64]
    """The same for each predicted box."""
    hits: NDArray[np.bool_]
    """(IoU thresholds, predicted boxes)."""
    ignored: NDArray[np.bool_]
    """Likewise, those that lie on a crowd or a difficult object."""


class _Box(NamedTuple):
    corners: Polygon
    crowd: bool = False
    difficult: bool = False
    score: float = 1.0


@dataclass(frozen=True, slots=True)
class _Boxes:
    """Of one category in one image."""

    said: list[_Box] = field(default_factory=list)
    true: list[_Box] = field(default_factory=list)

    def ious(self, max_boxes: int | None) -> NDArray[np.float64]:
        """As pycocotools wants them: a row for each said box, from the surest on."""
        said = [box.corners for box in sorted(self.said, key=lambda box: -box.score)[:max_boxes]]
        true, crowd = [box.corners for box in self.true], [box.crowd for box in self.true]
        return overlaps(np.array(said, float), np.array(true, float), crowd) if said and true else np.zeros(0)


def _by_category(records: list[Any]) -> dict[str, dict[int, _Boxes]]:
    """For each category of a true box, only the images that hold a box of it. pycocotools would visit every pair."""
    spelt = {name.casefold(): name for _, truth in records for name, _, crowd, _ in truth if name and not crowd}
    categories: dict[str, dict[int, _Boxes]] = {spelt[name]: {} for name in sorted(spelt)}
    for image, (said, truth) in enumerate(records):
        own: defaultdict[str, _Boxes] = defaultdict(_Boxes)
        for name, box, score in said:
            own[name].said.append(_Box(box, score=score))
        for name, box, crowd, difficult in truth:
            # A crowd without a category is a region that nobody annotated: no box in it counts, whatever its category.
            for category in list(own) if crowd and not name else [name.casefold()]:
                own[category].true.append(_Box(box, crowd, difficult))
        for name in own.keys() & spelt.keys():
            categories[spelt[name]][image] = own[name]
    return categories


def _precisions(images: Mapping[int, _Boxes], max_boxes: int | None) -> NDArray[np.float64]:
    """One category's average precision at each IoU threshold from 0.5 up, or -1 if none of its true boxes counts."""
    evaluation = _matched(images, max_boxes)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1))


def _matched(images: Mapping[int, _Boxes], max_boxes: int | None) -> Any:
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = _as_coco({image: boxes.true for image, boxes in images.items()})
        evaluation = COCOeval(truth, _as_coco({image: boxes.said for image, boxes in images.items()}), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [max_boxes or sys.maxsize]
        evaluation.computeIoU = lambda image, _: images[image].ious(max_boxes)
        evaluation.evaluate()
    return evaluation


def _as_coco(images: Mapping[int, list[_Box]]) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image, items in images.items():
        for box, crowd, difficult, score in items:
            place = {"id": len(annotations) + 1, "image_id": image, "category_id": 0}
            annotations.append({**place, **coco_shape(hull(box), crowd, difficult), "score": score})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": 0}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco

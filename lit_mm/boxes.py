"""Arithmetic on upright boxes."""

from collections.abc import Sequence

from lit_mm.samples import Box

MIN_VISIBLE = 0.3
"""A box with less of its area in view is gone."""


def _without(box: Box, hole: Box) -> list[Box]:
    """Up to four boxes that cover what `hole` leaves of `box`."""
    x0, y0, x1, y1 = box
    left, top, right, bottom = max(x0, hole[0]), max(y0, hole[1]), min(x1, hole[2]), min(y1, hole[3])
    if left >= right or top >= bottom:
        return [box]
    parts = (x0, y0, x1, top), (x0, bottom, x1, y1), (x0, top, left, bottom), (right, top, x1, bottom)
    return [part for part in parts if part[0] < part[2] and part[1] < part[3]]


def uncovered(boxes: list[Box], holes: Sequence[Box]) -> list[Box]:
    for hole in holes:
        boxes = [part for box in boxes for part in _without(box, hole)]
    return boxes


def area(box: Box) -> float:
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])


def is_hidden(box: Box | None, black: Sequence[Box]) -> bool:
    """Whether so much of the box is painted over that it cannot be asked for."""
    return box is not None and sum(map(area, uncovered([box], black))) < MIN_VISIBLE * area(box)


def longer_side(box: Box) -> float:
    return max(box[2] - box[0], box[3] - box[1])


def shared_area(one: Box, other: Box) -> float:
    return area((max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3])))


def iou(first: Box, second: Box) -> float:
    shared = shared_area(first, second)
    return shared / (area(first) + area(second) - shared or 1)

"""What a phase keeps of a sample's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lit_mm.samples import Box, Object, Sample


def _without(box: Box, hole: Box) -> list[Box]:
    """Up to four boxes that cover what `hole` leaves of `box`."""
    x0, y0, x1, y1 = box
    left, top, right, bottom = max(x0, hole[0]), max(y0, hole[1]), min(x1, hole[2]), min(y1, hole[3])
    if left >= right or top >= bottom:
        return [box]
    parts = (x0, y0, x1, top), (x0, bottom, x1, y1), (x0, top, left, bottom), (right, top, x1, bottom)
    return [part for part in parts if part[0] < part[2] and part[1] < part[3]]


def _uncovered(boxes: list[Box], holes: list[Box]) -> list[Box]:
    for hole in holes:
        boxes = [part for box in boxes for part in _without(box, hole)]
    return boxes


def _boxes(objects: list[Object]) -> list[Box]:
    return [item.box for item in objects if item.box]


def _area(boxes: list[Box]) -> float:
    return sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes)


@dataclass(frozen=True)
class OnlyCategories:
    """Forget all other objects, and paint those of the `blacked` categories black."""

    kept: tuple[str, ...]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        objects = [item for item in sample.objects if item.category in self.kept]
        hidden = _boxes([item for item in sample.objects if item.category in self.blacked])
        if hidden:  # What is now mostly black cannot be asked for either.
            objects = [
                item for item in objects if _area(_uncovered(_boxes([item]), hidden)) >= 0.3 * _area(_boxes([item]))
            ]
        return replace(sample, objects=tuple(objects), hidden=tuple(hidden))


@dataclass(frozen=True)
class OnlyShots:
    """Keep the `chosen` objects of each sample. The others stay known, so that no answer denies them."""

    chosen: Mapping[str, tuple[int, ...]]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        shots = [sample.objects[number] for number in self.chosen[sample.key]]
        others = [item for number, item in enumerate(sample.objects) if number not in self.chosen[sample.key]]
        hidden = _uncovered(_boxes([item for item in others if item.category in self.blacked]), _boxes(shots))
        unlisted = tuple(item for item in others if item.category not in self.blacked)
        return replace(sample, objects=tuple(shots), unlisted=unlisted, hidden=tuple(hidden))

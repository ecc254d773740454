"""Objects from the numbers in annotation files, with one rule for boxes that are empty or inside out."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import DataError
from lit_mm.samples import Box, ImageRef, Object, Polygon, Sample, Size, corners, hull
from lit_mm.sources.class_lists import NO_CLASS
from lit_mm.sources.parsing import run_lengths
from lit_mm.sources.parsing.records import as_number
from lit_mm.sources.source import Source

NO_AREA = "boxes of no area are left out"
_ELLIPSE_CORNERS = 48


def stated_size(width: object, height: object) -> Size | None:
    """An image's size as an annotation states it. Some tools write 0 for a size that they do not know."""
    size = int(as_number(width or 0, "the width")), int(as_number(height or 0, "the height"))
    return size if min(size) > 0 else None


def checked_box(x0: float, y0: float, x1: float, y1: float) -> Box:
    if x1 < x0:
        raise DataError(f"xmax ({x1:g}) is left of xmin ({x0:g}).")
    if y1 < y0:
        raise DataError(f"ymax ({y1:g}) is above ymin ({y0:g}).")
    return x0, y0, x1, y1


def boxed_sample(key: str, image: ImageRef, found: Iterable[Object | None], **more: Any) -> Sample:
    """Of the objects that were found, those without a box only mark their categories as incomplete."""
    objects = list(filter(None, map(_or_blind_spot, filter(None, found))))
    incomplete = {*more.pop("incomplete", ()), *(item.category for item in objects if not item.box)}
    boxed = tuple(item for item in objects if item.box)
    return Sample(key, (image,), objects=boxed, incomplete=tuple(sorted(incomplete)), **more)


def _or_blind_spot(item: Object) -> Object | None:
    """A region that nobody annotated has no category, so it is never asked for."""
    if not NO_CLASS.fullmatch(item.category):
        return item
    return Object("", item.box, crowd=True) if item.box else None


def make_object(source: Source, category: str, box: Box | None, quad: Polygon | None = None, **more: Any) -> Object:
    """A box of no area is counted, and gives an object without a box, as any shape does that is left out."""
    x0, y0, x1, y1 = box = checked_box(*(box or hull(quad or (0, 0))))
    if x0 == x1 or y0 == y1:
        source.leave_out(NO_AREA)
        return Object(category)
    return Object(category, box, quad, **more)


def leave_out_shape(source: Source, category: str, kind: str) -> Object:
    source.leave_out(f"shapes of the kind {kind[:40]!r} cannot be objects and are left out")
    return Object(category)


def turned(polygon: Polygon, degrees: float, about: tuple[float, float]) -> Polygon:
    """Clockwise, as seen in the image."""
    (x, y), cos, sin = about, math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(a - x, b - y) for a, b in zip(polygon[0::2], polygon[1::2], strict=True)]
    return tuple(round(value, 6) for a, b in offsets for value in (x + a * cos - b * sin, y + a * sin + b * cos))


def turned_object(item: Object, degrees: float, about: tuple[float, float] | None = None) -> Object:
    """The object with its box turned clockwise, by default about its centre."""
    if item.box is None or degrees % 360 == 0:
        return item
    x0, y0, x1, y1 = item.box
    quad = turned(corners(item.box), degrees, about or ((x0 + x1) / 2, (y0 + y1) / 2))
    return replace(item, box=hull(quad), quad=quad)


def polygon_object(source: Source, category: str, polygon: Polygon) -> Object:
    if len(polygon) % 2:
        raise DataError("a polygon has an odd count of numbers.")
    if len(polygon) < 6:
        source.leave_out("polygons of fewer than 3 points are left out")
        return Object(category)
    return make_object(source, category, hull(polygon), polygons=(polygon,))


def ellipse_object(
    source: Source, category: str, centre: tuple[float, float], radii: tuple[float, float], degrees: float = 0
) -> Object:
    (x, y), (a, b), angle = centre, radii, math.radians(degrees)
    if min(radii) < 0:
        raise DataError(f"a radius is negative ({min(radii):g}).")
    steps = [2 * math.pi * step / _ELLIPSE_CORNERS for step in range(_ELLIPSE_CORNERS)]
    outline = tuple(value for step in steps for value in (x + a * math.cos(step), y + b * math.sin(step)))
    across = round(math.hypot(a * math.cos(angle), b * math.sin(angle)), 6)
    down = round(math.hypot(a * math.sin(angle), b * math.cos(angle)), 6)
    box = x - across, y - down, x + across, y + down
    return make_object(source, category, box, polygons=(turned(outline, degrees, centre),))


def mask_object(
    source: Source, category: str, patch: NDArray[np.bool_], corner: tuple[float, float], size: Size | None
) -> Object:
    """`patch` is (H, W), and `corner` is the place of its top left in an image of this `size`."""
    if size is None:
        raise DataError("a mask needs the width and height of its image.")
    if max(map(abs, corner)) > max(size):
        raise DataError("the mask lies outside the image.")
    left, top = map(int, corner)
    columns, rows = np.flatnonzero(patch.any(0)).tolist(), np.flatnonzero(patch.any(1)).tolist()
    box = (left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1) if rows else (0, 0, 0, 0)
    return make_object(source, category, box, rle=run_lengths.encoded(patch, left, top, size))


def grouped(shapes: Iterable[tuple[Object, Hashable | None]]) -> tuple[Object, ...]:
    """Shapes of one category and one group are the parts of one object. Those of the group None stand alone."""
    groups: dict[Hashable, list[Object]] = {}
    for number, (item, group) in enumerate(shapes):
        groups.setdefault(number if group is None else (item.category, group), []).append(item)
    wholes = ([part for part in parts if part.box] or parts[:1] for parts in groups.values())
    return tuple(parts[0] if len(parts) == 1 else _joined(parts) for parts in wholes)


def _joined(parts: list[Object]) -> Object:
    box = hull(tuple(value for part in parts for value in part.box or ()))
    masks = [part.rle for part in parts if part.rle]
    drawn = [part.polygons or (part.quad or corners(part.box or box),) for part in parts if not part.rle]
    polygons = tuple(polygon for outlines in drawn for polygon in outlines)
    whole = Object(parts[0].category, box, crowd=parts[0].crowd, difficult=any(part.difficult for part in parts))
    return replace(whole, rle=run_lengths.union(masks, polygons)) if masks else replace(whole, polygons=polygons)

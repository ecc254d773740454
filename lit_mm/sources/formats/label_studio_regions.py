"""The regions of a Label Studio annotation as objects and words. Coordinates are percent of the image's size."""

from dataclasses import dataclass, field, replace
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Object, Size, Word
from lit_mm.sources.formats import shapes
from lit_mm.sources.formats.tool_exports import as_label
from lit_mm.sources.parsing.records import Record, as_list, as_number, as_numbers
from lit_mm.sources.source import Source

_PLACE = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points")
_KINDS = ("rectangle", "polygon", "ellipse", "keypoint", "brush", "bitmask", "vector")


@dataclass
class Region:
    """One drawn shape. Each control that says something of it repeats its place."""

    place: dict[str, Any]
    kind: str
    size: Size | None
    labels: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


def is_region(value: object) -> bool:
    return isinstance(value, dict) and any(name in value for name in ("x", "points", "rle", "imageDataURL"))


def region_of(value: Record, size: Size | None) -> Region:
    place = {name: found for name in _PLACE if (found := value.get(name)) is not None}
    labels = [as_label(label) for kind in ("", *_KINDS) for label in as_list(value.get(f"{kind}labels"))]
    kind = next((kind for kind in _KINDS if value.has(f"{kind}labels")), None)
    if kind is None:
        told_by = {"points": "polygon", "radiusX": "ellipse", "height": "rectangle", "x": "keypoint"}
        kind = next((kind for name, kind in told_by.items() if name in place), "brush")
    return Region(place, kind, size, labels)


def objects_and_words(source: Source, regions: list[Region]) -> tuple[tuple[Object, ...], tuple[Word, ...]]:
    objects: list[Object] = []
    words: list[Word] = []
    for region in regions:
        if (shape := _shape(source, region)) is None:
            continue
        if not region.labels and not region.texts:
            source.leave_out("regions with neither a label nor a text are left out")
        objects += [replace(shape, category=label) for label in dict.fromkeys(region.labels)]
        if region.texts:
            words.append(Word(" ".join(region.texts), shape.box, line=len(words)))
    return tuple(objects), tuple(words)


def _shape(source: Source, region: Region) -> Object | None:
    if region.kind not in ("rectangle", "polygon", "ellipse"):
        shapes.leave_out_shape(source, region.kind)
        return None
    if (size := region.size) is None:
        raise DataError("a region has no `original_width` and `original_height`, and its image cannot be read.")

    def pixels(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(round(value * size[axis % 2] / 100, 6) for axis, value in enumerate(values))

    if region.kind == "polygon":
        return shapes.polygon_object(source, "", pixels(as_numbers(region.place.get("points"), "each coordinate")))
    names = ("x", "y", "radiusX", "radiusY") if region.kind == "ellipse" else ("x", "y", "width", "height")
    x, y, across, down = pixels(tuple(as_number(region.place.get(name), name) for name in names))
    degrees = as_number(region.place.get("rotation", 0), "rotation")
    if region.kind == "ellipse":
        return shapes.ellipse_object(source, "", (x, y), (across, down), degrees)
    item = shapes.make_object(source, "", (x, y, round(x + across, 6), round(y + down, 6)))
    return item and shapes.turned_object(item, degrees, about=(x, y))

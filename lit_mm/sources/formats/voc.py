"""PASCAL VOC's XML files, with the oriented boxes of DIOR and roLabelImg."""

import math
import re
from collections.abc import Iterator, Sequence

from lit_mm.errors import DataError
from lit_mm.samples import Object, Polygon, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.annotation_files import as_label, one_per_image, split_by_list, with_unlabelled
from lit_mm.sources.formats.shapes import boxed_sample, checked_box, make_object, stated_size, turned_object
from lit_mm.sources.parsing.records import as_flag, as_number
from lit_mm.sources.parsing.xmlfiles import Node, child, children, read_xml, text_of
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import head

_DIOR_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]


class Voc(Reader):
    """VOC counts pixels from 1 and includes both ends, so `xmin` 1 is our 0 and `xmax` stays as it is."""

    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        if source.is_file and "/ImageSets/" in source.path:
            folder = source.path.rpartition("/ImageSets/")[0]
            return [file for file in storage.walk(f"{folder}/Annotations") if storage.suffix(file) == ".xml"]
        files = source.with_suffix(".xml")
        files = [file for file in files if storage.stem(file) != "annotations" or _looks_like_voc(file)]  # CVAT's.
        return files if any(map(_looks_like_voc, files[:3])) else []

    def files(self, source: Source) -> list[str]:
        return split_by_list(source, self.recognise(source) or source.with_suffix(".xml"), ".xml")

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        annotations = (file for file in files if storage.suffix(file) == ".xml")
        found = ((file, source.attempt(file, _sample, source, file)) for file in annotations)
        return with_unlabelled(source, one_per_image(source, found), source.with_suffix(".xml"))


def _looks_like_voc(file: str) -> bool:
    return re.search(r"<annotation\b", head(file), re.IGNORECASE) is not None


def _sample(source: Source, file: str) -> Sample:
    """Files get renamed while `<filename>` stays, so the XML's own name is tried first."""
    tag, content = read_xml(file, ("object", "attribute"))
    if tag != "annotation":
        raise DataError(f"the root element is <{tag}>, not VOC's <annotation>.")
    key, roots = storage.stem(file), source.roots(file, "JPEGImages-trainval", "JPEGImages-test")
    with source.record(content) as record:
        root = record.values
        name = text_of(root, "filename")
        name = f"{key}.jpg" if not name or source.finder.look(f"{key}.jpg", roots) else name
        size = stated_size(text_of(root, "size", "width"), text_of(root, "size", "height"))
        image = source.finder.find(name, roots, size)
        nodes = enumerate(children(root, "object"), 1)
        found = [source.attempt(f"{file}, object {number}", _object, source, node) for number, node in nodes]
    return boxed_sample(key, image, found)


def _numbers(node: Node, names: Sequence[str]) -> list[float]:
    return [as_number(text_of(node, name), f"<{name}>") for name in names]


def _object(source: Source, node: Node) -> Object:
    category, upright, turned = text_of(node, "name"), child(node, "bndbox"), child(node, "robndbox")
    if category is None:
        raise DataError("the object has no <name>.")
    if upright is None and turned is None:
        raise DataError("the object has no <bndbox>.")
    box = None
    if upright is not None:
        box = x0, y0, x1, y1 = checked_box(*_numbers(upright, ("xmin", "ymin", "xmax", "ymax")))
        if x0 < x1 and y0 < y1:
            box = min(max(x0 - 1, 0), x0), min(max(y0 - 1, 0), y0), x1, y1
    quad = None if turned is None else _quad(turned)
    difficult = as_flag(text_of(node, "difficult"), "<difficult>")
    item = make_object(source, as_label(category), box, quad, difficult=difficult)
    return item if quad else turned_object(item, _cvat_rotation(source, node))


def _cvat_rotation(source: Source, node: Node) -> float:
    degrees = 0.0
    for attribute in children(child(node, "attributes") or {}, "attribute"):
        name, value = text_of(attribute, "name"), text_of(attribute, "value")
        if name == "rotation":
            degrees = as_number(value or 0, "the rotation")
        else:
            source.unused.name(f"object.attributes.{name}")
    return degrees


def _quad(node: Node) -> Polygon:
    if child(node, "cx") is None:
        return tuple(_numbers(node, _DIOR_CORNERS))
    x, y, width, height, angle = _numbers(node, ("cx", "cy", "w", "h", "angle"))
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = [(a * width / 2, b * height / 2) for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return tuple(value for a, b in offsets for value in (x + a * cos - b * sin, y + a * sin + b * cos))

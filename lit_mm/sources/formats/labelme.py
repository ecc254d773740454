"""labelme's JSON files, one per image, and those of the tools that write its format."""

import base64
import io
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef, Object, Sample, Size, hull
from lit_mm.sources import storage
from lit_mm.sources.formats import shapes
from lit_mm.sources.formats.annotation_files import as_label, one_per_image, paired_files, some_fit, with_unlabelled
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_flag, as_id, as_list, as_numbers, as_text
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import head

_POINT_COUNTS = {"rectangle": (2, 4), "oriented_rectangle": (4,), "rotation": (4,), "circle": (2,), "mask": (2,)}


class Labelme(Reader):
    """Shapes with an area are objects. The image's flags that are set are its caption."""

    task = ("detection", "caption")
    provides = ("objects", "captions")

    def recognise(self, source: Source) -> list[str]:
        """A damaged file among good ones is told by its image's name, and then refused."""
        files = source.with_suffix(".json")
        if not some_fit(files, _is_labelme):
            return []
        paired = paired_files(source, ".json")
        return [file for file in files if file in paired or _is_labelme(file)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        found = ((file, source.attempt(file, _sample, source, file)) for file in files)
        return with_unlabelled(source, one_per_image(source, found), source.with_suffix(".json"))


def _is_labelme(file: str) -> bool:
    start = head(file, 1 << 16)
    if re.search(r'"imageData"\s*:\s*"[^"]*$', start):  # With sorted keys, the image hides all others.
        return True
    keys = set(re.findall(r'"(shapes|shape_type|points|imagePath|imageData|imageHeight)"\s*:', start))
    return not start.lstrip().startswith("[") and len(keys) > 1 and not keys.isdisjoint(("shapes", "imageData"))


def _sample(source: Source, file: str) -> Sample:
    with source.record(read_document(file)) as record:
        if not record.has("shapes"):
            raise DataError("it has no `shapes`, so it is no labelme file.")
        size = shapes.stated_size(record.get("imageWidth"), record.get("imageHeight"))
        drawn = enumerate(as_list(record.get("shapes")), 1)
        found = [source.attempt(f"{file}, shape {number}", _shape, source, values, size) for number, values in drawn]
        flags = ", ".join(_set_flags(record))
        image, objects = _image(source, file, record, size), _objects(source, list(filter(None, found)))
        return shapes.boxed_sample(storage.stem(file), image, objects, captions=(flags,) if flags else ())


def _objects(source: Source, found: Sequence[tuple[Object, str | None]]) -> tuple[Object, ...]:
    """Outlines of one label and group are the parts of one object, but of several rectangles each is a whole one."""
    places = [(item.category, group) if group and _is_rectangle(item) else None for item, group in found]
    apart = {place for place, count in Counter(filter(None, places)).items() if count > 1}
    if apart:
        source.notes["rectangles with one label and one group_id stay separate objects"] += len(apart)
    pairs = zip(found, places, strict=True)
    return shapes.grouped((item, None if place in apart else group) for (item, group), place in pairs)


def _is_rectangle(item: Object) -> bool:
    return bool(item.box) and not (item.polygons or item.rle)


def _set_flags(record: Record) -> list[str]:
    if not isinstance(record.look("flags"), Mapping):
        return []
    flags = record.get("flags")
    return [name for name, value in flags.items() if isinstance(value, bool) and flags.get(name)]


def _image(source: Source, file: str, record: Record, size: Size | None) -> ImageRef:
    """Files get renamed and moved while `imagePath` stays. Only the embedded image is then surely the right one."""
    written, roots = as_text(record.get("imagePath"), "imagePath").replace("\\", "/"), source.roots(file)
    stem = storage.stem(file)
    own = f"{stem}{storage.suffix(written) or '.jpg'}"
    renamed = bool(written) and storage.stem(written) != stem
    names = [own, written, posixpath.basename(written)] if renamed else [written, own]
    name = next((name for name in names if name and source.finder.look(name, roots)), None)
    if (name is None or (renamed and name != own)) and record.look("imageData") and source.store is not None:
        stored = source.store(_decoded(record.get("imageData"), "imageData"), own)
        return replace(stored, width=size[0], height=size[1]) if size else stored
    return source.finder.find(name or written or own, roots, size)


def _decoded(text: object, what: str) -> bytes:
    try:
        return base64.b64decode("".join(as_text(text, what).rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise DataError(f"{what} is not valid base64.") from None


def _shape(source: Source, values: object, size: Size | None) -> tuple[Object, str | None] | None:
    """The object, and its group."""
    shape = Record(values)
    if (item := _object(source, shape, size)) is None:
        return None
    marks = [shape.get("difficult")]
    if isinstance(shape.look("flags"), Mapping):
        marks.append(shape.get("flags").get("difficult"))
    group = shape.get("group_id")
    difficult = any(as_flag(mark, "difficult") for mark in marks)
    return replace(item, difficult=difficult), None if group is None else as_id(group)


def _object(source: Source, shape: Record, size: Size | None) -> Object | None:
    label = as_label(shape.need("label"))
    kind = as_text(shape.get("shape_type"), "shape_type").strip().lower() or "polygon"
    points = as_numbers(shape.need("points"), "each coordinate")
    if label == "_background_" or (kind != "polygon" and kind not in _POINT_COUNTS):
        item = shapes.leave_out_shape(source, label, label if label == "_background_" else kind)
        return None if label == "_background_" else item
    if kind != "polygon" and len(points) / 2 not in _POINT_COUNTS[kind]:
        raise DataError(f"a {kind} has {_POINT_COUNTS[kind][0]} points, not {len(points) / 2:g}.")
    if kind == "polygon":
        return shapes.polygon_object(source, label, points)
    if kind == "rectangle":
        return shapes.make_object(source, label, hull(points))
    if kind == "circle":
        radius = math.dist(points[:2], points[2:])
        return shapes.ellipse_object(source, label, (points[0], points[1]), (radius, radius))
    if kind == "mask":
        return shapes.mask_object(source, label, _patch(shape.need("mask")), hull(points)[:2], size)
    return shapes.make_object(source, label, None, points)


def _patch(text: object) -> NDArray[np.bool_]:
    try:
        with Image.open(io.BytesIO(_decoded(text, "the mask")), formats=["PNG"]) as image:
            return np.asarray(image if len(image.getbands()) == 1 else image.convert("L")) > 0
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise DataError("the mask is not a readable PNG image.") from None

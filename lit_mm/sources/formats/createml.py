"""Create ML's JSON: a list of images, each with its boxes by their centre and size in pixels."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Object, Sample
from lit_mm.sources.formats.annotation_files import as_label, one_per_image, some_fit
from lit_mm.sources.formats.shapes import boxed_sample, make_object
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import Record, as_list, as_number
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import head

_LOOKED_AT = 1 << 18


class CreateMl(Reader):
    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        """labelImg writes a file per image, and one without boxes has no coordinates to be told by."""
        files = source.with_suffix(".json", ".jsonl")
        return list(filter(_lists_images, files)) if some_fit(files, _has_boxes) else []

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        rows = ((file, f"{file}, {place}", values) for file in files for place, values in read_values(file))
        found = ((where, source.parse(where, values, partial(_sample, source, file))) for file, where, values in rows)
        return one_per_image(source, found)


def _lists_images(file: str) -> bool:
    start = head(file, _LOOKED_AT)
    keys = r'"annotations?"\s*:\s*\[', r'"(image|image_?file_?name|path)"\s*:\s*"'
    return all(re.search(key, start, re.IGNORECASE) for key in keys)


def _has_boxes(file: str) -> bool:
    box = r'"coordinates"\s*:\s*\{[^{}]*"width"'
    return re.search(box, head(file, _LOOKED_AT), re.IGNORECASE) is not None and _lists_images(file)


def _sample(source: Source, file: str, record: Record) -> Sample:
    if not record.has("annotation") and not record.has("annotations"):
        raise DataError("it has no list of `annotations`.")
    image = source.image(record.get("imagefilename") or record.need("image"), file)
    boxes = enumerate(as_list(record.get("annotations", "annotation")), 1)
    objects = [source.attempt(f"{source.where}, box {number}", _object, source, values) for number, values in boxes]
    fields = record.others("image", "imagefilename")
    return boxed_sample(posixpath.splitext(image.name)[0], image, objects, fields=fields)


def _object(source: Source, values: object) -> Object:
    annotation = Record(values)
    label, place = as_label(annotation.need("label")), Record(annotation.need("coordinates"))
    x, y, width, height = (as_number(place.need(name), name) for name in ("x", "y", "width", "height"))
    if min(width, height) > 0 and max(x, y, width, height) <= 1:
        raise DataError("the coordinates seem to be fractions of the image's size. Write them in pixels.")
    return make_object(source, label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))

"""Tables of boxes: a row per box, with or without a header, or a row per image with nested `objects`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Sample
from lit_mm.sources import storage
from lit_mm.sources.class_lists import files_around
from lit_mm.sources.formats.box_rows import BoxRow, box_columns, box_row, class_field, has_nested_boxes, is_negative
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.formats.coco import coco_kind
from lit_mm.sources.formats.layout import has_other_labels, is_layout
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing import tables
from lit_mm.sources.parsing.records import Record, as_id, read_records
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import split_name

_RETINANET_COLUMNS = ("image", "x1", "y1", "x2", "y2", "class")
_NUMBER = re.compile(r"-?[\d.,]+([eE][-+]?\d+)?")


class BoxTable(Reader):
    task = "detection"
    provides = ("objects",)
    takes_box_format = True
    last_resort = True

    def recognise(self, source: Source) -> list[str]:
        found = [file for file in source.record_files if _bare_header(source, file) or _is_box_table(source, file)]
        return found and found + [file for file in source.record_files if _has_verdicts(source, file)]

    def files(self, source: Source) -> list[str]:
        if not source.is_folder:
            files = super().files(source)
            return list(dict.fromkeys([*files, *(other for file in files for other in _verdicts_beside(source, file))]))
        nested = (file for file in source.record_files if source.peek(file).has("objects"))
        return source.of_split(self.recognise(source) or list(nested))

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        verdicts = [file for file in files if _has_verdicts(source, file)]
        absent = _negatives(source, verdicts)
        for sample in settled(source, (row for file in files if file not in verdicts for row in _rows(source, file))):
            yield replace(sample, absent=tuple(absent[storage.stem(sample.image.name)])) if verdicts else sample


def _has_verdicts(source: Source, file: str) -> bool:
    """Whether it is a table of Open Images' labels, which says of whole images what was found and what was not."""
    record = source.peek(file)
    has_boxes = record.has("boxes") or box_columns(record)
    return all(map(record.has, ("image_id", "label_name", "confidence"))) and not has_boxes


def _verdicts_beside(source: Source, file: str) -> list[str]:
    around = files_around(storage.parent(file)) if source.peek(file).has("label_name") else ()
    of_split = (other for other in around if split_name(storage.stem(other)) == split_name(storage.stem(file)))
    return [other for other in of_split if storage.suffix(other) == ".csv" and _has_verdicts(source, other)]


def _negatives(source: Source, files: Sequence[str]) -> defaultdict[str, list[str]]:
    """By image, the categories that were looked for and not found."""
    absent = defaultdict(list)
    for file in files:
        for record in filter(is_negative, (Record(values) for _, values in read_records(file, {}))):
            with suppress(DataError):  # The list of classes may name only those that have boxes.
                absent[as_id(record.need("image_id"))].append(source.class_name(as_id(record.need("label_name"))))
    return absent


def _is_box_table(source: Source, file: str) -> bool:
    record = source.peek(file)
    if not (record.has("image") or record.has("image_id")) or has_other_labels(record):
        return False
    if is_layout(record) and (record.has("categories") or record.has("caption")):
        return False
    if record.has("caption") and source.box_format is None:  # A table of captions may say where each one belongs.
        return box_columns(record) is not None and class_field(source, record) is not None
    nested = record.has("objects") and (not record.look("objects") or has_nested_boxes(source, record))
    return (nested or record.has("boxes") or box_columns(record) is not None) and not coco_kind(file)


def _bare_header(source: Source, file: str) -> tables.Header | None:
    """For a table of RetinaNet's rows, which has none: path, x1, y1, x2, y2, class."""
    if storage.suffix(file) not in (*tables.SUFFIXES, ".txt") or source.peek(file).values:
        return None
    with suppress(DataError):
        for row in tables.top_rows(file):
            name, *cells = row.names or ("",)
            if not is_image(name) or len(cells) < 5 or any(cells[5:]):
                continue
            if not any(cells) or (cells[4] and all(map(_NUMBER.fullmatch, cells[:4]))):
                return replace(row, names=_RETINANET_COLUMNS, line=0)
    return None


def _rows(source: Source, file: str) -> Iterator[BoxRow]:
    parse = partial(box_row, source, file)
    if (header := _bare_header(source, file)) is None:
        if source.peek(file).has("caption") and box_columns(source.peek(file)):
            fix = "Set `format: captions` to train on them instead"
            source.notes[
                f"{source.relative(file)} has captions beside its boxes, which detection does not use. {fix}"
            ] = 1
        yield from source.each_record(file, parse)
        return
    for place, values in tables.read_rows(file, header):
        if isinstance(values, dict) and len(values) < 6:
            name, *cells = values.values()
            if name.startswith("sep="):
                continue
            if any(cells) or not is_image(name):
                values = DataError(f"expected path, x1, y1, x2, y2 and class, found {len(values)} cells.")
        if row := source.parse(f"{file}, {place}", values, parse):
            yield row

"""Records with an image, a caption, and lists of categories, boxes and oriented boxes."""

from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.samples import Sample
from lit_mm.sources.formats.box_rows import box_row
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.formats.coco import coco_kind
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.source import Reader, Source


class Layout(Reader):
    """Boxes are x0, y0, x1, y1 by default. Where all numbers are under 1.5, they are fractions of the size."""

    task = "layout"
    provides = ("objects", "captions")
    loose = True
    takes_box_format = True

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.record_files if is_layout(source.peek(file)) and not coco_kind(file)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        rows = (row for file in files for row in source.each_record(file, partial(box_row, source, file)))
        return settled(source, rows, joined_last=True)


def has_other_labels(record: Record) -> bool:
    """Whether its boxes belong to a chat, a phrase, a question or words."""
    return any(record.has(role) for role in ("turns", "phrase", "question", "boxes_seq", "words"))


def is_layout(record: Record) -> bool:
    return record.has("image") and (record.has("boxes") or record.has("quads")) and not has_other_labels(record)

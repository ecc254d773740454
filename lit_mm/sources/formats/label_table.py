"""Tables that give each image a class: in one column, or as a column of 0 and 1 per class."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.box_rows import (
    box_columns,
    class_field,
    class_names,
    image_name,
    is_guessed,
    is_negative,
)
from lit_mm.sources.formats.layout import has_other_labels
from lit_mm.sources.images import place_of
from lit_mm.sources.parsing.records import Record, as_cell_list, read_records
from lit_mm.sources.parsing.tables import fold
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import split_name

_NAMING = ("image", "image_id", "id_code", "id")
_OTHER_KINDS = ("caption", "boxes", "quads", "objects", "annotations", "answer", "video")
_TICKS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_ROBOFLOW = "_classes"


class LabelTable(Reader):
    """An image's classes are its categories and, joined by commas, its caption."""

    task = "caption"
    provides = ("captions", "objects")
    loose = True
    last_resort = True

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.record_files if _is_label_table(source, file)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        by_image: dict[object, Sample] = {}
        for file in files:
            samples = list(source.each_record(file, partial(_sample, source, file)))
            _doubt_beside_class_folders(source, file, samples)
            for sample in samples:
                first = by_image.setdefault(place := place_of(sample.image), replace(sample, objects=(), absent=None))
                objects = first.objects if sample.absent else tuple(dict.fromkeys(first.objects + sample.objects))
                absent = first.absent if sample.absent is None else (first.absent or ()) + sample.absent
                by_image[place] = replace(first, objects=objects, absent=absent)
        for sample in by_image.values():
            if sample.objects:
                yield replace(sample, captions=(", ".join(item.category for item in sample.objects),))
            else:
                source.leave_out("images that are only said to lack classes are left out", sample.image.path)


def _is_label_table(source: Source, file: str) -> bool:
    record = source.peek(file)
    if not any(map(record.has, _NAMING)) or any(map(record.has, _OTHER_KINDS)) or has_other_labels(record):
        return False
    if box_columns(record) or (source.is_folder and "submission" in storage.stem(file).lower()):
        return False  # A competition's sample submission holds made-up labels.
    with suppress(DataError, StopIteration):
        first = Record(next(read_records(file, source.columns))[1], source.columns)
        if not record.has("image") and not source.finder.look(str(image_name(first)), source.roots(file)):
            return False  # Its ids may be those of the classes.
        if field := class_field(source, record):
            return not any(isinstance(item, dict | list) for item in as_cell_list(first.look(field)))
        ticks = [str(first.values.get(name)).strip().lower() in _TICKS for name in _class_columns(record)]
        return storage.stem(file) == _ROBOFLOW or (len(ticks) > 1 and all(ticks))
    return False


def _class_columns(record: Record) -> list[str]:
    taken = {record.field_for(role) for role in (*_NAMING, "split")}
    taken |= {name for name in record.values if Record({name: 1}).field_for(*_NAMING, "split")}
    return [name for name in record.values if name and name not in taken and name not in record.values.hidden]


def _class_field(source: Source, file: str, record: Record) -> str | None:
    """None where each column stands for a class."""
    one_hot = storage.stem(file) == _ROBOFLOW and "categories" not in source.columns
    return None if one_hot else class_field(source, record)


def _doubt_beside_class_folders(source: Source, file: str, samples: Sequence[Sample]) -> None:
    """A table whose class columns are guessed does not outrank folders that seem to be classes."""
    field = _class_field(source, file, source.peek(file))
    if not source.is_folder or not (is_guessed(field) if field else storage.stem(file) != _ROBOFLOW):
        return
    homes = [(posixpath.basename(storage.parent(sample.image.path)), sample) for sample in samples]
    folders = {home for home, _ in homes if not split_name(home) and "image" not in home.lower()}
    differ = sum(home in folders and Object(home) not in sample.objects for home, sample in homes)
    if len(folders) > 1 and differ:
        table, shown = source.relative(file), " and ".join(sorted(folders)[:2])
        source.notes[f"the classes are taken from {table}, and not from folders such as {shown}"] = 1
        cause = (
            f"cannot tell whether this table or folders such as {shown} give the classes. "
            f"For the folders, set `ignore: [{table}]`; for the table, set `format: label_table`."
        )
        of_columns, source.doubts = source.doubts, {}  # Only the first doubt is shown, and this one goes before those.
        source.doubt("a table beside class folders", cause, count=differ, where=file)
        source.doubts |= of_columns


def _sample(source: Source, file: str, record: Record) -> Sample | None:
    """Where rows have a confidence, only their classes were looked for. Those of a negative are also `absent`."""
    name, field = image_name(record), _class_field(source, file, record)
    if field is None:
        names = [column for column in _class_columns(record) if _ticked(record, column) and fold(column) != "unlabeled"]
    else:
        names = class_names(source, record, field)
    if not names:
        source.leave_out("rows without a class are left out")
        return None
    absent = tuple(names) if is_negative(record) else () if field and record.has("confidence") else None
    image, fields = source.image(name, file), record.unread(field)
    return Sample(image.name, (image,), objects=tuple(map(Object, names)), absent=absent, fields=fields)


def _ticked(record: Record, column: str) -> bool:
    if (tick := _TICKS.get(str(record.values[column]).strip().lower())) is None:
        raise DataError(
            f"{column} must be 0 or 1, as each column stands for a class. If it is none, set `ignore: [{column}]`; "
            f"if it names the class, set `columns: {{categories: {column}}}`."
        )
    return tick

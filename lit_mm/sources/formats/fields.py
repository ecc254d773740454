"""Rows of fields to extract from a document, such as `image,company,date,total`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lit_mm.errors import DataError
from lit_mm.runtime.validation import Text, checked
from lit_mm.samples import Sample
from lit_mm.sources.images import embedded_or_named, place_of
from lit_mm.sources.parsing.records import Record, as_list, as_texts, parsed_text
from lit_mm.sources.parsing.tables import SHEET
from lit_mm.sources.source import Reader, Source

_ITEMS = "items"


@dataclass
@checked
class FieldRows(Reader):
    """All that a record holds, but its images, pages, id and split, is the answer. `task: extract` chooses it."""

    line_items: Sequence[Text] = ()
    """In a table with a row for each line item: their columns. A document's rows make its list `items`."""

    task = "extract"
    provides = ("document",)

    def files(self, source: Source) -> list[str]:
        return source.of_split(tables_of_fields(source) or source.record_files)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        documents: dict[object, tuple[Sample, dict[str, Any]]] = {}

        def add(file: str, record: Record) -> None:
            sample, values = self._row(source, file, record)
            _, known = documents.setdefault(tuple(map(place_of, sample.images)), (sample, {}))
            item = {name: values.pop(name) for name in self.line_items if name in values}
            if differing := [name for name, value in values.items() if known.get(name, value) != value]:
                raise DataError(
                    f"an earlier row has another {differing[0]} for {sample.image.name}. If each row is a line item, "
                    f"list all their columns, as in `format: {{name: fields, line_items: "
                    f"{[*self.line_items, *differing]}}}`."
                )
            known.update(values)
            if item:
                known.setdefault(_ITEMS, []).append(item)

        for file in files:
            list(source.each_record(file, partial(add, file)))
        for sample, values in documents.values():
            yield replace(sample, document=json.dumps(values, ensure_ascii=False, default=str) if values else None)

    def _row(self, source: Source, file: str, record: Record) -> tuple[Sample, dict[str, Any]]:
        if lacking := [name for name in self.line_items if name not in record.values or name == _ITEMS]:
            raise DataError(f"`line_items` has {lacking[0]!r}, which is no column, or is the name of their list.")
        names = as_texts(record.get("page") if _lists_scans(record) else record.need("image"))
        images = tuple(source.image(embedded_or_named(name), file) for name in names)
        sample = Sample(record.key(), images, fields=record.others("id", "image"))
        spent = {SHEET, *map(record.field_for, ("id", "page", "split"))}
        spent |= {name for name in record.values if Record({name: None}, source.columns).has("image")}
        values = {name: _answer(record.values.get(name)) for name in record.values if name and name not in spent}
        if len(values) == 1 and isinstance(only := next(iter(values.values())), dict):
            values = only
        return sample, {name: value for name, value in values.items() if value is not None}


def tables_of_fields(source: Source) -> list[str]:
    """The files whose records have an image, and no text in one of the forms that `ocr` reads."""
    records = {file: source.peek(file) for file in source.record_files}
    shown = [file for file, record in records.items() if record.has("image") or _lists_scans(record)]
    return [file for file in shown if not (records[file].has("words") or records[file].has("ground_truth"))]


def _lists_scans(record: Record) -> bool:
    """Whether `pages` names the image files."""
    return not record.has("image") and record.has("page")


def _answer(value: object) -> object:
    """A value without its empty and ignored parts, or None. Only a list or an object is parsed from text."""
    if isinstance(value, str):
        parsed = parsed_text(value)
        is_structure = parsed is not None and all(isinstance(item, str | dict) for item in as_list(parsed))
        return _answer(parsed) if is_structure else str(value).strip() or None
    if isinstance(value, Mapping):
        return {name: item for name in value if (item := _answer(value.get(name))) is not None} or None
    if isinstance(value, list):
        return [item for item in map(_answer, value) if item is not None] or None
    if isinstance(value, bytes):
        raise DataError("a field holds a file. Name it with `columns: {image: FIELD}`, or list it under `ignore`.")
    return None if isinstance(value, float) and math.isnan(value) else value

"""Answers as a table: a row for each, and two columns for each extracted field, its value and its confidence."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from lit_mm.errors import ConfigError
from lit_mm.runtime.outputs import inert

Lines = Callable[[], Iterable[dict[str, Any]]]
"""Gives the lines of a predictions file, anew at each call."""
_FIRST, _LAST = ("key", "image", "prediction", "confidence"), ("boxes", "points", "prompt", "error")
_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 1_048_576, 16_384, 32_767
"""Of a sheet, and of a cell."""


def _cells(line: dict[str, Any]) -> dict[str, object]:
    cells = {name: line[name] for name in (*_FIRST, *_LAST) if line.get(name) not in (None, "")}
    cells |= {name: json.dumps(line[name], ensure_ascii=False) for name in ("boxes", "points") if name in line}
    for name, field in line.get("extracted", {}).items():
        while name in (*_FIRST, *_LAST) or name in cells or f"{name} confidence" in cells:
            name += " (field)"
        cells |= {name: field["value"], f"{name} confidence": field["confidence"]}
    return cells


def _rows(lines: Lines) -> Iterator[list[Any]]:
    """The header comes first. A file name that is not UTF-8 gets escapes."""
    seen = dict.fromkeys(name for line in lines() for name in _cells(line))
    header = [*_FIRST, *(name for name in seen if name not in (*_FIRST, *_LAST)), *filter(seen.__contains__, _LAST)]
    yield list(map(_encodable, header))
    for cells in map(_cells, lines()):
        yield [_encodable(cells.get(name)) for name in header]


def _encodable(value: object) -> object:
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value


def write_csv(path: Path, lines: Lines) -> None:
    with open(path, "w", newline="", encoding="utf-8-sig") as file:  # Without the mark, Excel takes another encoding.
        rows = ([inert(value) if isinstance(value, str) else value for value in row] for row in _rows(lines))
        csv.writer(file).writerows(rows)


def write_workbook(path: Path, lines: Lines) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    sheet.freeze_panes = "B2"

    def as_text(text: str) -> Any:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", text))
        cell.data_type, cell.number_format = "s", "@"  # Else `=1+1` is a formula, and `007` a number once edited.
        return cell

    try:
        for number, row in enumerate(_rows(lines), 1):
            longest = max(len(value) for value in ("", *row) if isinstance(value, str))
            if number > _MOST_ROWS or len(row) > _MOST_COLUMNS or longest > _MOST_CHARACTERS:
                raise ConfigError(
                    f"row {number:,} does not fit into a workbook, which holds {_MOST_ROWS:,} rows, {_MOST_COLUMNS:,} "
                    f"columns and {_MOST_CHARACTERS:,} characters in a cell. Add --format csv; the answers are kept."
                )
            sheet.append([as_text(value) if isinstance(value, str) else value for value in row])
    finally:
        book.save(path)  # Only this removes the sheet's temporary file.

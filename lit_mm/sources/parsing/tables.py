"""Delimited text as spreadsheets save it: any common delimiter, a title above the header, blank rows."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lit_mm.errors import DataError, UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.textfiles import MAX_LINE_CHARS, first_lines, lines_of, open_text

_DELIMITERS = "\t,;|"
_MOST_ROW_LINES, _MOST_ROW_CHARS = 200_000, 16 << 20
"""Of a row that goes on over several lines."""
WORKBOOK_ADVICE = "A workbook is not read: save its sheet as CSV (UTF-8)."


def is_workbook(path: str) -> bool:
    return storage.suffix(path) in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def advice_on_tables(files: Collection[str]) -> str | None:
    """What to do about a table among files of which none could be read. None if there is no table."""
    if any(storage.suffix(file) in (".csv", ".tsv") for file in files):
        return "A table needs a header row with known names, such as `image,caption`, or `columns` to explain its own."
    return WORKBOOK_ADVICE if any(map(is_workbook, files)) else None


def fold(name: object) -> str:
    """`Image Name`, `image_name` and `imageName` are one field."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).casefold()


class Cell(str):
    """Text from a table, which unlike JSON has no other way to hold a list."""


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    line: int


def find_header(path: str, known: Collection[str], least: int = 1) -> Header | None:
    """The row near the top in which most cells are `known` (folded) field names, and at `least` so many."""
    best, most = None, least - 1
    for (number, line), delimiter in itertools.product(enumerate(first_lines(path), 1), _DELIMITERS):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        found = len({fold(cell) for cell in cells} & set(known))
        if found > most and (found > 1 or not any(re.search(r"\.\w{3,4}(#\d+)?$", cell) for cell in cells)):
            best, most = Header(tuple(cell.strip() for cell in cells), delimiter, number), found
    return best


def read_rows(path: str, header: Header) -> Iterator[tuple[str, dict[str, str] | DataError]]:
    """Each row under the header with its place, or the reason why its cells cannot be trusted."""
    names = [fold(name) for name in header.names if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UnreadableFile(f"{path}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    with open_text(path) as file:
        for line, cells in _split(itertools.islice(lines_of(file, path), header.line, None), header, path):
            if not any(cell.strip() for cell in cells) or [fold(cell) for cell in cells if cell] == names:
                continue
            if any(cell.strip() for cell in cells[len(header.names) :]):
                cause = f"{len(cells)} cells under {len(header.names)} columns. Quote text that holds the delimiter."
                yield f"line {line}", DataError(cause)
            else:
                yield f"line {line}", dict(zip(header.names, map(Cell, cells), strict=False))


class _Feed:
    """Hands lines to `csv`, and keeps those of the row that it is reading."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._chars = lines, 0
        self.taken: list[str] = []

    def start_row(self) -> None:
        self.taken.clear()
        self._chars = 0

    @property
    def is_overlong(self) -> bool:
        return len(self.taken) > _MOST_ROW_LINES or self._chars > _MOST_ROW_CHARS

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self.is_overlong:
            raise csv.Error(f"the row runs over {_MOST_ROW_LINES:,} lines or {_MOST_ROW_CHARS:,} characters")
        self.taken.append(next(self._lines))
        self._chars += len(self.taken[-1])
        return self.taken[-1]


def _split(lines: Iterator[str], header: Header, path: str) -> Iterator[tuple[int, list[str]]]:
    """Rows with the number of their first line.

    Tab-separated files often have no quoting at all, so a cell there may merely start with a quotation mark.
    Such a row is split at its tabs; it must never swallow the rows after it.
    """
    feed = _Feed(lines)
    taken = feed.taken
    reader = csv.reader(feed, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if feed.is_overlong and 2 * sum(header.delimiter in line for line in taken) < len(taken):
                raise UnreadableFile(f"{path}, line {number}: a cell is too long ({error}). Mend the row.") from None
            if header.delimiter in "\t|" or (len(taken) == 1 and taken[0].count('"') % 2 == 0):
                yield from ((number + n, _split_line(line, header.delimiter)) for n, line in enumerate(taken))
            else:
                raise UnreadableFile(f"{path}, line {number}: a quotation mark is never closed ({error}).") from None
        else:
            if cells is None:
                return
            rows = [_split_line(line, header.delimiter) for line in taken if line.strip()] if len(taken) > 1 else []
            if header.delimiter in "\t|" and len(rows) > 1 and all(len(row) == len(header.names) for row in rows):
                yield from enumerate(rows, number)
            else:
                yield number, cells
        number += len(taken)
        feed.start_row()


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\n")
    padded = re.sub(rf'"[ \xa0]+(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([padded], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.split(delimiter)

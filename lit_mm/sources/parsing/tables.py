"""Tables as spreadsheets save them: workbooks, or text with any common delimiter. Titles and blank rows may occur."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lit_mm.errors import DataError, UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.parsing import workbooks
from lit_mm.sources.parsing.cells import Cell, cell_type
from lit_mm.sources.splits import folder_split
from lit_mm.sources.storage.local import warn_of_data
from lit_mm.sources.textfiles import MAX_LINE_CHARS, first_lines, lines_of, open_text

SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
SHEET = "_sheet"
"""The field for the name of a row's sheet, in a workbook of which several are read."""
_DELIMITERS = "\t,;|"
_MOST_ROW_LINES, _MOST_ROW_CHARS = 200_000, 16 << 20
_OVERLONG = f"the row runs over {_MOST_ROW_LINES:,} lines or {_MOST_ROW_CHARS:,} characters"
_ROWS_FOR_DECIMAL_MARK = 1000
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_FILE_NAME = re.compile(r"\.\w{3,4}(#\d+)?$")
_NO_VALUES = frozenset(("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "```"))
"""What failed formulas leave in a cell, and the end of a code fence around a table that was copied from a page."""
Rows = Iterator[tuple[str, dict[str, str] | DataError]]


def advice_on_tables(files: Collection[str]) -> str | None:
    """What to do about a table among files of which none could be read. None if there is no table."""
    suffixes = set(map(storage.suffix, files))
    if suffixes.isdisjoint((".csv", ".tsv")):
        for file in filter(workbooks.is_workbook, files):
            workbooks.top_of(file)  # It raises the reason why a workbook cannot be opened.
    if not suffixes.isdisjoint(SUFFIXES):
        return "A table needs a header row with known names, such as `image,caption`, or `columns` to explain its own."
    if not suffixes.isdisjoint((".xlsb", ".xls", ".ods", ".numbers")):
        return "This kind of workbook is not read: save it as .xlsx or as CSV."
    return None


def fold(name: object) -> str:
    """`Image Name`, `image_name` and `imageName` are one field."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).casefold()


def plain_name(text: str) -> str:
    """One spelling for names that look alike: with composed accents, single plain spaces and nothing invisible."""
    return " ".join((text if text.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFC", text))).split())


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    line: int
    sheet: str | None = None
    like: tuple["Header", ...] = ()
    """In a workbook with several sheets of these columns: the header of each. `names` then ends with a field for it."""


def top_rows(path: str) -> Iterator[Header]:
    """Each of the first rows as if it were the header: under every delimiter, or in every sheet."""
    if workbooks.is_workbook(path):
        for sheet, rows in workbooks.top_of(path).items():
            yield from (Header(tuple(cell.strip() for cell in cells), "", line, sheet) for line, cells in rows)
        return
    for (line, text), delimiter in itertools.product(enumerate(first_lines(path), 1), _DELIMITERS):
        with suppress(csv.Error):
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            yield Header(tuple(cell.strip() for cell in cells), delimiter, line)


def find_header(path: str, known: Collection[str], least: int = 1) -> Header | None:
    """The row near the top in which most cells are `known` (folded) field names, and at `least` so many."""
    best = _best_row(top_rows(path), known, least)
    if best is None or best.sheet is None or len(like := _like(path, best, known)) < 2:
        return best
    are_splits = "split" not in map(fold, best.names) and any(folder_split(str(other.sheet)) for other in like)
    return replace(best, names=(*best.names, "split" if are_splits else SHEET), like=like)


def _best_row(rows: Iterable[Header], known: Collection[str], least: int) -> Header | None:
    """A sheet that names files comes before a cover or a legend, and a wide row before a title."""
    rows = list(rows)
    with_files = [row for row in rows if any(map(_FILE_NAME.search, row.names))]
    sheets_with_files = {row.sheet for row in with_files}
    ranks = {}
    for row in rows:
        names = {fold(name) for name in row.names if name}
        found = len(names.intersection(known))
        if found >= least and (found > 1 or row not in with_files):
            ranks[row] = row.sheet in sheets_with_files, found, len(names)
    return max(ranks, key=ranks.__getitem__, default=None)


def _like(path: str, header: Header, known: Collection[str]) -> tuple[Header, ...]:
    """The header of each sheet that has most of this one's columns, and all that are `known`. A split needs two."""
    names, found = {fold(name) for name in header.names if name}, []
    for sheet, rows in itertools.groupby(top_rows(path), lambda row: row.sheet):
        is_split = folder_split(str(sheet))
        best = _best_row(rows, names, min(2, len(names)) if is_split else len(names) // 2 + 1)
        if best and (is_split or names.intersection(known) <= set(map(fold, best.names))):
            found.append(best)
    return tuple(found)


def read_rows(path: str, header: Header) -> Rows:
    """Each row under the header with its place, or the reason why its cells cannot be trusted."""
    if header.sheet is not None:
        yield from _workbook_rows(path, header)
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    with open_text(path) as file:
        yield from _named(path, header, _split(itertools.islice(lines_of(file, path), header.line, None), header, path))


def _workbook_rows(path: str, header: Header) -> Rows:
    headers = {like.sheet: like for like in header.like or [header]}
    for sheet, rows in workbooks.read_sheets(path, headers).items():
        if sheet not in headers:
            warn_of_data(f"{path}: the sheet {sheet!r} is not read, as it lacks the columns of {header.sheet!r}.")
            continue
        own, width = headers[sheet], len(headers[sheet].names)  # A sheet stores no empty cell at a row's end.
        below = ((number, (cells + [""] * width)[:width]) for number, cells in rows if number > own.line)
        for place, row in _named(path, own, below):
            yield place, {**row, header.names[-1]: sheet} if header.like and isinstance(row, dict) else row


def _named(path: str, header: Header, rows: Iterator[tuple[int, Sequence[str]]]) -> Rows:
    unit = "line" if header.sheet is None else f"sheet {header.sheet!r}, row"
    names = [fold(name) for name in header.names if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UnreadableFile(f"{path}, {unit} {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    first = list(itertools.islice(rows, _ROWS_FOR_DECIMAL_MARK))
    as_cell: type[Cell] = cell_type([texts for _, texts in first], header.delimiter)
    for line, texts in itertools.chain(first, rows):
        cells = [as_cell("" if text in _NO_VALUES else text) if type(text) is str else text for text in texts]
        start = next(filter(str.strip, cells), None)
        if start is None or (fold(start) in names and [fold(cell) for cell in cells if cell] == names):
            continue
        if any(map(str.strip, cells[len(header.names) :])):
            cause = f"{len(cells)} cells under {len(header.names)} columns. Quote text that holds the delimiter."
            yield f"{unit} {line}", DataError(cause)
        else:
            yield f"{unit} {line}", dict(zip(header.names, cells, strict=False))


def _split(lines: Iterator[str], header: Header, path: str) -> Iterator[tuple[int, list[str]]]:
    """Rows with the number of their first line.

    Tab-separated files often have no quoting at all, so a cell there may merely start with a quotation mark.
    Such a row is split at its tabs; it must never swallow the rows after it.
    """
    taken: list[str] = []  # The lines of the row that is being read.
    number, chars = header.line + 1, 0

    def next_line() -> str:
        nonlocal chars
        if len(taken) > _MOST_ROW_LINES or chars > _MOST_ROW_CHARS:
            if 2 * sum(header.delimiter in line for line in taken) < len(taken):
                raise UnreadableFile(f"{path}, line {number}: a cell is too long ({_OVERLONG}). Mend the row.")
            raise csv.Error(_OVERLONG)
        taken.append(next(lines))
        chars += len(taken[-1])
        return taken[-1]

    reader = csv.reader(iter(next_line, None), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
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
        number, chars = number + len(taken), 0
        taken.clear()


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\n")
    padded = re.sub(rf'"[ \xa0]+(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([padded], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.split(delimiter)

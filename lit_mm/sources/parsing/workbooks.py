"""The visible sheets of an Excel workbook, with each cell as the text that the sheet shows."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from itertools import islice
from typing import Any

from lit_mm.errors import LitMMError, UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.parsing.cells import ShownNumber

SUFFIXES = (".xlsx", ".xlsm")
MAX_BYTES = 200 << 20
"""Of its sheets and texts when they are unpacked."""
_MOST_ROWS = 1 << 20
"""Excel's own limit."""
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)"')
_NO_RESULT = re.compile(rb'<c r="(\w+)"[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v>0?</v>)?</c>')
"""What libraries write for a formula. They mark the workbook with `fullCalcOnLoad`, and leave the rest to Excel."""
_LAYOUT_CODES = re.compile(r"\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].")
"""In a number format: colours, conditions and padding, and a currency with its locale."""
_DIGITS = re.compile(r"(?P<before>[^0#?@]*)(?P<whole>[#,0]*[0#])(?:\.(?P<decimals>0+))?(?P<after>[^0#?,]*)")

Sheets = dict[str, list[tuple[int, list[str]]]]
"""By name: each row that holds something, with its number."""


def is_workbook(path: str) -> bool:
    return storage.suffix(path) in SUFFIXES


def top_of(path: str) -> Sheets:
    """The first rows of each sheet, for telling formats apart."""
    return _top_of(path, storage.stamp(path))


@lru_cache(maxsize=64)
def _top_of(path: str, stamp: str) -> Sheets:
    return read_sheets(path)


def read_sheets(path: str, whole: Collection[str | None] = ()) -> Sheets:
    """All rows of the sheets named in `whole`, and the first of the others. A formula gives its saved result."""
    from openpyxl.reader.excel import ExcelReader

    try:
        with storage.open_file(path) as file, warnings.catch_warnings(action="ignore"):  # They are about styles.
            reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            if sum(part.file_size for part in reader.archive.infolist() if "/media/" not in part.filename) > MAX_BYTES:
                raise UnreadableFile(f"{path} unpacks to over {MAX_BYTES >> 20} MB, the limit. Save it as CSV.")
            reader.read()
            is_uncalculated = b'fullCalcOnLoad="1"' in reader.archive.read(reader.parser.workbook_part_name)
            members = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
            sheets = {}
            for sheet in (sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"):
                xml = reader.archive.read(members[sheet.title])
                if sheet.title in whole and is_uncalculated and (formula := _NO_RESULT.search(xml)):
                    place = f"{path}, sheet {sheet.title!r}, cell {formula[1].decode()}"
                    raise UnreadableFile(f"{place}: its formula has no result. Recalculate it in Excel, and save it.")
                sheets[sheet.title] = list(islice(_rows(sheet, xml), None if sheet.title in whole else 20))
            return {name: rows for name, rows in sheets.items() if rows}
    except LitMMError:
        raise
    except Exception as error:  # A damaged part can end in almost any error of zipfile, the XML parser or openpyxl.
        cause = f"is damaged, locked with a password, or no .xlsx workbook ({str(error).partition(chr(10))[0]})"
        raise UnreadableFile(f"{path} {cause}. Save it again as .xlsx, without a password.") from None


def _rows(sheet: Any, xml: bytes) -> Iterator[tuple[int, list[str]]]:
    """A cell that is merged over several rows is in each of them."""
    from openpyxl.utils import column_index_from_string

    merges = defaultdict(list)
    for letters, first, last in _MERGED_DOWN.findall(xml):
        merges[int(first)].append((column_index_from_string(letters.decode()) - 1, int(last)))
    carried: dict[int, tuple[int, str]] = {}
    sheet.reset_dimensions()  # Some programs state a wrong size, to which the rows would be cut.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS or (number == 1 and xml.count(b"</row>") > _MOST_ROWS):
            raise ValueError(f"a sheet has over {_MOST_ROWS:,} rows")
        cells = {column: _shown(cell) for column, cell in enumerate(row) if cell.value is not None}
        carried |= {column: (last, cells[column]) for column, last in merges.get(number, ()) if column in cells}
        if cells:
            cells |= {column: cell for column, (last, cell) in carried.items() if number <= last}
            yield number, [cells.get(column, "") for column in range(max(cells) + 1)]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(" 00:00:00").removesuffix("" if value.second else ":00")
    if not isinstance(value, int | float):
        return re.sub("_x000[ABD]_\n?", "\n", str(value))  # Excel's escapes of line breaks.
    number = ShownNumber(_formatted(value, cell.number_format))
    number.value = float(value)
    return number


def _formatted(value: float, number_format: str) -> str:
    """What one types as `50%`, `$4.50` or `007` is stored as a bare number with a format."""
    plain = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    layout = _DIGITS.fullmatch(_LAYOUT_CODES.sub(r"\1", number_format.partition(";")[0]))
    if layout is None:
        return f"{plain:f}"
    before, after = (re.sub(r'["\\]', "", layout[part]) for part in ("before", "after"))
    is_percentage = "%" in re.sub(r'".*?"|\\.', "", layout[0])
    with localcontext(rounding=ROUND_HALF_UP):
        size, decimals = abs(plain) * (100 if is_percentage else 1), len(layout["decimals"] or "")
        width = max(1, layout["whole"].count("0")) + (decimals + 1 if decimals else 0)
        digits = f"{size:0{width}{',' * (',' in layout['whole'])}.{decimals}f}"
    return f"{'-' * (value < 0)}{before}{digits}{after}"

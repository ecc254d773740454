"""A table's cells: text that may also be read as a number, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

from lit_mm.errors import DataError

_NUMBERS = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+|\d*)(\{mark}\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
"""By decimal mark. The other mark, an apostrophe or a space may stand between thousands."""


class Cell(str):
    """Text from a table, which unlike JSON has no other way to hold a list or a number. `float` reads the number."""

    decimal_mark = ""
    """What the table's other cells show it to be, if they do."""

    def __float__(self) -> float:
        if self.decimal_mark != ",":
            try:
                return float(str(self))
            except ValueError:
                pass
        readings = _readings(self)
        if len(set(readings.values())) > 1 and not self.decimal_mark:
            raise DataError(f"{self} could be {readings['.']:g} or {readings[',']:g}. Save it without a comma.")
        if not readings:
            raise ValueError(self)
        return readings.get(self.decimal_mark, next(iter(readings.values())))


class _PointCell(Cell):
    decimal_mark = "."


class _CommaCell(Cell):
    decimal_mark = ","


class ShownNumber(Cell):
    """A workbook's number. Its text is what the sheet shows, such as `50%`, and `float` gives the stored value."""

    value: float

    def __float__(self) -> float:
        return self.value


def _readings(text: str) -> dict[str, float]:
    """The number that a text spells under each decimal mark that it fits."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    marks = [mark for mark, number in _NUMBERS.items() if number.fullmatch(text) and re.search(r"\d", text)]
    return {mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")) for mark in marks}


def cell_type(rows: Sequence[Sequence[str]], delimiter: str) -> type[Cell]:
    """The class for the cells of a table that starts with these rows, which decides what `1,234` and `1.234` are."""
    columns = [{text for text in column if type(text) is str} for column in zip_longest(*rows)]
    texts = (text for column in columns for text in column if "." in text or "," in text)
    numbers = {text: found for text in texts if (found := _readings(text))}
    marks = {mark for found in numbers.values() if len(found) == 1 for mark in found}
    if not marks and any(any(map(str.isdecimal, column)) for column in columns if not column.isdisjoint(numbers)):
        # In a column with whole numbers, 1.020 counts thousands: a decimal would have lost its last zero.
        marks = {"," if "." in text else "." for text in numbers if re.search(r"[.,]\d\d0$", text)} - {delimiter}
    if not marks and delimiter == ";" and any("," in text for text in numbers):
        return _CommaCell  # Spreadsheets take semicolons where the comma is the decimal mark.
    return Cell if len(marks) != 1 else _CommaCell if "," in marks else _PointCell

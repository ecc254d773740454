"""Words and lines of text, from the files that OCR datasets and engines write."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Word, hull
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats.shapes import checked_box
from lit_mm.sources.parsing import tables
from lit_mm.sources.parsing.records import Record, as_number, as_numbers, as_text
from lit_mm.sources.source import Source
from lit_mm.sources.textfiles import first_line, read_lines, read_text

_NUMBER = r"\s*-?\d+(?:\.\d+)?\s*"
_EIGHT = re.compile(rf"((?:{_NUMBER}[,;\t]){{7}}{_NUMBER})(?:[,;\t](.*))?$")
_FOUR = re.compile(r'((?:\d+[, ]+){4})"(.*)"$')
_TESSERACT = frozenset(("level", "wordnum", "conf"))


def has_boxes(file: str) -> bool:
    """Whether the file gives the places of its words."""
    line = first_line(file).strip()
    return bool(_EIGHT.match(line) or _FOUR.match(line) or tables.find_header(file, _TESSERACT, least=3))


def read_words(source: Source, file: str) -> tuple[Word, ...]:
    if not has_boxes(file):
        return from_text(read_text(file))
    if header := tables.find_header(file, _TESSERACT, least=3):
        rows: Iterable[tuple[str, Any]] = tables.read_rows(file, header)
        if first_line(file).startswith("level\tpage_num"):  # As Tesseract wrote it, so a quotation mark is text.
            rows = [
                (f"line {n}", dict(zip(header.names, line.split("\t"), strict=False))) for n, line in read_lines(file)
            ][1:]
        lines: dict[tuple[Any, ...], int] = {}
        found = [source.parse(f"{file}, {place}", row, partial(_tesseract, lines)) for place, row in rows]
    else:
        found = [source.attempt(f"{file}, line {n}", _icdar, line, at) for at, (n, line) in enumerate(read_lines(file))]
    return tuple(word for word in found if word and word.text)


def _icdar(line: str, number: int) -> Word:
    """The transcript is all that follows the coordinates, commas included. `###` marks text that cannot be read."""
    found = _EIGHT.match(line) or _FOUR.match(line)
    if found is None:
        raise DataError("expected 8 coordinates and a transcript.")
    text = (found[2] or "").strip()
    box = hull(tuple(map(float, re.findall(r"-?[\d.]+", found[1]))))
    return Word(text, box, 0.0 if text == "###" else None, number)


def _tesseract(lines: dict[tuple[Any, ...], int], record: Record) -> Word | None:
    if as_number(record.need("level"), "level") != 5:
        use_whole(record.values)  # A page, block, paragraph or line only sums up its words.
        return None
    record.get("word_num")  # The rows are in that order.
    x, y, width, height, confidence = (as_number(record.need(n), n) for n in ("left", "top", "width", "height", "conf"))
    number = lines.setdefault(tuple(record.get(f"{unit}_num") for unit in ("page", "block", "par", "line")), len(lines))
    return Word(
        as_text(record.get("text"), "text").strip(),
        checked_box(x, y, x + width, y + height),
        max(0, confidence) / 100,
        number,
    )


def from_text(text: str) -> tuple[Word, ...]:
    return tuple(Word(line.strip(), line=number) for number, line in enumerate(text.splitlines()) if line.strip())


def from_json(item: object, line: int = 0) -> Word:
    if not isinstance(item, Mapping):
        return Word(as_text(item, "word").strip(), line=line)
    record = Record(item)
    shape = as_numbers(record.get("box", "boxes", "quads", "points"), "a word's box")
    if len(shape) < 4 * bool(shape) or len(shape) % 2:
        raise DataError(f"a word's box must be 4 numbers or a polygon, not {len(shape)} numbers.")
    box = checked_box(*shape) if len(shape) == 4 else hull(shape) if shape else None
    confidence = record.get("confidence", "conf", "score")
    if confidence is not None and not 0 <= (confidence := as_number(confidence, "a word's confidence")) <= 1:
        raise DataError(f"a word's confidence must be from 0 to 1, not {confidence:g}. Divide percentages by 100.")
    number = int(as_number(record.get("line") or line, "a word's line"))
    return Word(as_text(record.get("text"), "word").strip(), box, confidence, number)


def donut_wrapper(text: str) -> dict[str, Any] | None:
    """The JSON object that `text` is, if it is one of Donut's."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        content = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return content if {"gt_parse", "gt_parses", "text_sequence"} & set(content) else None

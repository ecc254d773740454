"""PaddleOCR's detection labels: on each line an image's path, a tab, and a JSON list of texts with their corners."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Sample, Word, hull
from lit_mm.sources import storage
from lit_mm.sources.parsing.records import Record, as_flag, as_numbers, as_text
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import first_lines

LINE = re.compile(r'([^\t]+?)(?:\t| {4})\s*("?\s*\[.*?)\t*')
_UNREADABLE = ("###", "*")
_WORKING_FILES = ("fileState.txt", "rec_gt.txt")
"""PPOCRLabel writes them beside its labels, and they would pass for lists of captions."""


class PaddleOcr(Reader):
    """A text that is marked difficult or unreadable gets the confidence 0."""

    task = "ocr"
    provides = ("words",)

    def recognise(self, source: Source) -> list[str]:
        labels = _label_files(source)
        folders = set(map(storage.parent, labels))
        working = [file for file in source.record_files if posixpath.basename(file) in _WORKING_FILES]
        return labels + [file for file in working if storage.parent(file) in folders]

    def files(self, source: Source) -> list[str]:
        return source.of_split(_label_files(source) if source.is_folder else source.files)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        for file in files:
            yield from source.each_line(file, partial(_sample, source, file))


def _label_files(source: Source) -> list[str]:
    return [file for file in source.record_files if storage.suffix(file) in (".txt", ".tsv") and _has_labels(file)]


def _has_labels(file: str) -> bool:
    return any(LINE.match(line) and '"transcription"' in line and '"points"' in line for line in first_lines(file))


def _sample(source: Source, file: str, line: str) -> Sample:
    if (found := LINE.fullmatch(line)) is None:
        raise DataError("expected an image's path, a tab and a JSON list.")
    quoted = found[2].startswith('"')  # As a spreadsheet saves the cell.
    try:
        items = json.loads(found[2][1:-1].replace('""', '"') if quoted else found[2], strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"the list is not valid JSON: {error}.") from None
    words = []
    for number, item in enumerate(items):
        with source.record(item) as record:
            words.append(_word(record, number))
    images = (source.image(found[1].strip('"'), file),)
    return Sample(images=images, words=tuple(word for word in words if word.text))


def _word(record: Record, line: int) -> Word:
    points = as_numbers(record.need("points"), "a text's points")
    if len(points) < 4 or len(points) % 2:
        raise DataError(f"a text's points must be two or more pairs of numbers, not {len(points)} numbers.")
    text = as_text(record.get("transcription") if record.has("transcription") else record.need("transcription"), "text")
    unreadable = as_flag(record.get("difficult"), "difficult") or text.strip() in _UNREADABLE
    return Word(text.strip(), hull(points), 0.0 if unreadable else None, line)

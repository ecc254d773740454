"""DOTA's label files: per object four corners in pixels, a category and a difficulty."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.annotation_files import as_label, paired_files, with_unlabelled
from lit_mm.sources.formats.shapes import boxed_sample, make_object
from lit_mm.sources.parsing.records import as_flag, as_number
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import first_line

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates)\s*:", re.IGNORECASE)
_ROW = re.compile(r"(-?\d[\d.]*\s+){8}[^\d\s.-]")


class Dota(Reader):
    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        if _is_data_yaml(source):
            return dota_label_files(source)
        files = list(paired_files(source, ".txt")) or source.with_suffix(".txt")
        lines = map(first_line, files[:20])
        return files if any(_HEADER.match(line) or _ROW.match(line) for line in lines) else dota_label_files(source)

    def files(self, source: Source) -> list[str]:
        return source.of_split(self.recognise(source)) if _is_data_yaml(source) else super().files(source)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        return with_unlabelled(source, (_sample(source, file) for file in files), source.with_suffix(".txt"))


def _sample(source: Source, file: str) -> Sample:
    image = source.image(f"{storage.stem(file)}.png", file)
    return boxed_sample(storage.stem(file), image, source.each_line(file, partial(_object, source)))


def _is_data_yaml(source: Source) -> bool:
    return source.is_file and storage.suffix(source.path) in (".yaml", ".yml")


def dota_label_files(source: Source) -> list[str]:
    """Those in folders named `labelTxt`, unless there are also YOLO's `labels`. Roboflow puts a data.yaml by them."""
    by_folder: dict[str, list[str]] = {}
    for file in storage.walk(source.folder) if _is_data_yaml(source) else source.with_suffix(".txt"):
        if storage.suffix(file) == ".txt":
            by_folder.setdefault(posixpath.basename(storage.parent(file)).lower(), []).append(file)
    return [] if "labels" in by_folder else by_folder.get("labeltxt", [])


def _object(source: Source, line: str) -> Object | None:
    if header := _HEADER.match(line):
        source.unused.name(header[1].lower())
        return None
    words = line.split()
    if len(words) < 9:
        raise DataError(f"expected 8 coordinates and a category, found {len(words)} values.")
    quad = tuple(as_number(word, "each of the 8 coordinates") for word in words[:8])
    flag = words.pop() if len(words) > 9 and words[-1].isdecimal() else None
    return make_object(source, as_label(" ".join(words[8:])), None, quad, difficult=as_flag(flag, "the difficulty"))

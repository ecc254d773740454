"""Lists of classes beside a table, which give the names of codes such as `3`, `n01440764` and `/m/01yrx`."""

import csv
import posixpath
import re

from lit_mm.sources import storage
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import Record, as_list
from lit_mm.sources.textfiles import read_lines

CODE = re.compile(r"\d+|n\d{8}|/[mg]/\w+")
NO_CLASS = re.compile(r"_*(dont[ _-]?care|ignored?([ _-]?(region|area)s?)?)_*", re.IGNORECASE)
"""What KITTI, labelme, VisDrone and others call a region that nobody annotated."""
_LIST = re.compile(
    r"(?!.*(colou?r|weight|count|split|stat|freq))(.*[_. -])?"
    r"(class(es|names|list)?|categories|synsets?|label_?(names|list)|label\w*map|id2label|label2id)"
    r"([_. -].*)?\.(txt|csv|tsv|json|pbtxt)|labels\.(txt|csv|json)|(words|names)\.txt|.*\.names",
    re.IGNORECASE,
)
_PBTXT_FIELD = re.compile(r"""(\w+)\s*:\s*("[^"]*"|'[^']*'|\d+)""")
_USUAL_FOLDERS = ("meta", "metadata", "annotations", "labels", "classes")


class Counted(dict[str, str]):
    """The names of a list without codes, by their places from 0."""


def is_class_list(path: str) -> bool:
    return _LIST.fullmatch(posixpath.basename(path)) is not None


def holds_labels(path: str, first: Record) -> bool:
    """Whether a file that is named like a list gives the classes of images."""
    is_by_id = storage.stem(path).lower() == "labels" and first.has("id") and not first.has("name")
    return is_by_id or any(map(first.has, ("image", "image_id", "annotations")))


def files_around(folder: str) -> list[str]:
    """Those in the folder, and in the usual folders for metadata inside it and beside it."""
    inside = [f"{folder}/{name}" for name in storage.list_folder(folder).folders if name.lower() in _USUAL_FOLDERS]
    beside = [f"{storage.parent(folder)}/{name}" for name in ("meta", "metadata")]
    folders = dict.fromkeys([folder, *inside, *filter(storage.is_folder, beside)])
    return [f"{holder}/{name}" for holder in folders for name in storage.list_folder(holder).files]


def names_by_code(path: str) -> dict[str, str]:
    """A name stands before or after its code. Names without codes count from 0. Empty if the file is no such list."""
    rows = _json_rows(path) if storage.suffix(path) == ".json" else _text_rows(path)
    if any(is_image(cell) for row in rows for cell in row):
        return {}
    coded: dict[str, str] = {}
    for row in rows:
        codes, names = list(filter(CODE.fullmatch, row)), list(filter(_is_name, row))
        if codes and names:
            coded[codes[0]] = names[0]
    if 2 * len(coded) >= len(rows):
        return coded
    if any(len(row) != 1 for row in rows) or not any(_is_name(row[0]) for row in rows):
        return {}
    has_header = Record({rows[0][0]: 1}).field_for("categories", "name", "class", "class_name") is not None
    return Counted((str(number), name) for number, (name,) in enumerate(rows[has_header:]))


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not CODE.fullmatch(cell)


def _text_rows(path: str) -> list[list[str]]:
    lines = [line for _, line in read_lines(path)]
    if storage.suffix(path) == ".pbtxt":  # TensorFlow's label map.
        items = [dict(re.findall(_PBTXT_FIELD, item)) for item in " ".join(lines).split("}")[:-1]]
        return [[item.get("id", ""), item.get("display_name", item.get("name", "")).strip("'\"")] for item in items]
    if storage.suffix(path) == ".csv":
        return [[cell.strip() for cell in row] for row in csv.reader(lines)]
    pairs = [re.fullmatch(rf"({CODE.pattern})[\s,:]+(.+)|(.+?)[\s,:]+(\d+)", line) for line in lines]
    return [list(filter(None, pair.groups())) if pair else [line] for pair, line in zip(pairs, lines, strict=True)]


def _json_rows(path: str) -> list[list[str]]:
    items = [value for _, value in read_values(path)]
    if len(items) == 1 and isinstance(items[0], dict):
        return [[code, *map(str, as_list(name))] for code, name in items[0].items() if not isinstance(name, dict)]
    cells = ([item.get("id"), item.get("name", "")] if isinstance(item, dict) else as_list(item) for item in items)
    return [list(map(str, row)) for row in cells]

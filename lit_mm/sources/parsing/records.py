"""Records from JSON, JSON Lines, CSV and Parquet files, with fields found under their usual names."""

import ast
import json
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from lit_mm.errors import DataError
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import Fields, Ignore, tracked
from lit_mm.sources.images import is_image_or_pdf
from lit_mm.sources.parsing import columnar, jsonfiles, tables
from lit_mm.sources.textfiles import head

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", *tables.SUFFIXES, *columnar.SUFFIXES)

FIELDS: dict[str, tuple[str, ...]] = {
    "id": ("dataid", "question_id", "qid", "id", "uid", "key"),
    "image": (
        *("image", "images", "image_path", "image_name", "image_file", "file_name", "file_path"),
        *("img", "img_path", "img_name", "file", "path", "pdf", "pdf_path", "pdf_file"),
    ),
    "page": ("page", "pages", "page_number", "page_numbers", "page_no", "page_num"),
    "video": ("video", "videos", "video_path"),
    "start": ("start", "start_time", "video_start"),
    "end": ("end", "end_time", "video_end"),
    "image_id": ("image_id",),
    "caption": ("caption", "captions", "sentences", "text", "comment", "description", "title"),
    "turns": ("conversations", "messages", "conversation"),
    "system": ("system",),
    "question": ("question", "query"),
    "answer": ("answers", "answer", "multiple_choice_answer"),
    "weights": ("answer_weights", "weights"),
    **dict.fromkeys(("options", "hint", "option_letter", "option_text", "index_from_0", "index_from_1"), ()),
    "split": ("split",),
    "text": ("text", "ground_truth", "transcript", "transcription", "text_sequence"),
    "words": ("words",),
    "boxes": ("boxes", "bboxes", "bbox", "bndboxes"),
    "quads": ("obboxes", "obbox", "quads", "oriented_boxes"),
    "categories": ("categories", "labels", "category", "label"),
    "crowd": ("iscrowd", "is_group_of"),
    "difficult": ("difficult", "is_difficult", "ignore"),
    "parallels": ("parallels",),
    "points": ("points",),
    "phrase": ("expression", "phrase"),
    "prompt": (),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
"""For each role that `columns` can name, the fields that fill it by default, in order of preference."""

_fold = lru_cache(maxsize=4096)(tables.fold)
_FOLDED = {role: tuple(map(_fold, names)) for role, names in FIELDS.items()}
_PLAIN = str, int, float
_PLAIN_NUMBERS = frozenset((int, float))
_MOST_SHOWN = 30
_MOST_DEPTH = 4
_LONGEST_VALUE = 256
_WRAPPERS = ("data", "annotations", "questions", "records", "items", "samples", "rows", "images")


@lru_cache(maxsize=4096)
def _usual_names(role: str) -> tuple[str, ...]:
    return _FOLDED.get(role) or (_fold(role),)


@lru_cache(maxsize=64)
def _by_folded_name(keys: tuple[Any, ...]) -> Mapping[str, Any]:
    return {_fold(key): key for key in keys}


class Record:
    """A mapping whose keys match in any case, and by role. What `get` returns counts as used; see `accounting`."""

    chosen_by: frozenset[Any] = frozenset()
    """The fields that `where` has read. They stay among the sample's fields."""

    def __init__(self, values: object, columns: Mapping[str, str] | None = None) -> None:
        if isinstance(values, DataError):
            raise values
        if not isinstance(values, (dict, Mapping)):  # The first is far quicker to tell.
            raise DataError(f"expected an object with named fields, found {_shown(values)}.")
        self.values = values if isinstance(values, Fields) else Fields(values)
        hidden = self.values.hidden
        self._keys = _by_folded_name(tuple(key for key in values if key not in hidden) if hidden else tuple(values))
        self.columns = columns or {}

    def _names(self, role: str) -> tuple[str, ...]:
        return (_fold(self.columns[role]),) if role in self.columns else _usual_names(role)

    def has(self, role: str) -> bool:
        if not self._keys.keys().isdisjoint(self._names(role)):
            return True
        return "." in role and self._inside(role).has(role.partition(".")[2])

    def _inside(self, dotted: str) -> "Record":
        """The object under the first part of a dotted name, or an empty one."""
        inner = self.opened(dotted.partition(".")[0])
        return Record(inner if isinstance(inner, dict) else {})

    def is_named(self, role: str) -> bool:
        """Whether `columns` says which field fills the role."""
        return role in self.columns

    def has_any(self, folded_names: frozenset[str]) -> bool:
        """A quick way past many rare fields. The names are as `tables.fold` gives them."""
        return not folded_names.isdisjoint(self._keys)

    def field_for(self, *roles: str) -> Any:
        """The name of the first field under these roles that is neither null nor empty text, or None."""
        for role in roles:
            for name in self._names(role):
                if name in self._keys and dict.get(self.values, self._keys[name]) not in (None, ""):
                    return self._keys[name]
        return None

    def get(self, *roles: str) -> Any:
        """The value of that field, or None."""
        name = self.field_for(*roles)
        return None if name is None else self.values[name]

    def look(self, *roles: str) -> Any:
        """As `get`, but the field does not count as used: for telling what kind of record this is."""
        name = self.field_for(*roles)
        return None if name is None else dict.get(self.values, name)

    def whole(self, *roles: str) -> Any:
        """As `get`, and all inside the value counts as used. Like `has`, it takes a dotted name."""
        name = self.field_for(*roles)
        if name is None and "." in roles[0]:
            return self._inside(roles[0]).whole(roles[0].partition(".")[2])
        return None if name is None else self.values.whole(name)

    def opened(self, *roles: str) -> Any:
        """As `get`, and a list or object that is written as JSON text, as in a table's cell, is parsed."""
        name = self.field_for(*roles)
        if name is None:
            return None
        if isinstance(text := self.values[name], str) and (parsed := parsed_text(text)) is not None:
            self.values[name] = tracked(parsed, self.values.path_of(name), self.values.ignore)
        return self.values[name]

    def need(self, role: str) -> Any:
        value = self.get(role)
        if value is not None:
            return value
        name = self.columns.get(role, role)
        if self.has(role):
            raise DataError(f"the {name} is empty.")
        hint = f" Name the right one with `columns: {{{role}: FIELD}}`." if role in FIELDS else ""
        raise DataError(f"no {name!r} field among {', '.join(map(str, self.values)) or 'none'}.{hint}")

    def refusal(self, role: str, cause: str, without_it: str) -> DataError:
        """The error for a field that would change what is trained on, and cannot be honoured.

        `cause` follows the field's name, and `without_it` says what ignoring the field leads to.
        """
        path = self.values.path_of(self.field_for(role))
        return DataError(f"`{path}` {cause}. To {without_it}, set `ignore: [{path}]`.")

    def key(self) -> str:
        value = self.get("id")
        return "" if value is None else as_id(value)

    def others(self, *used: str) -> Mapping[str, Any]:
        """The plain values that fill none of the `used` roles, those of nested objects, and a short answer."""
        taken = set().union(*map(self._names, used))
        names = [name for name in self.values if _fold(name) not in taken]
        return self._plain(names, self.field_for("answer") if "answer" in used else None)

    def unread(self, label: str | None = None) -> Mapping[str, Any]:
        """As `others`, of the fields that have not been read so far, and of the role or field `label`."""
        names = [name for name in self.values if name not in self.values.read or name in self.chosen_by]
        return self._plain(names, label and self.field_for(label))

    def _plain(self, names: Iterable[Any], label: str | None) -> Mapping[str, Any]:
        """The second map of a ChainMap is kept out of the dataset's fingerprint."""
        own, further = {}, dict(_short_values(label, dict.get(self.values, label))) if label else {}
        for name in names:
            if isinstance(value := dict.get(self.values, name), dict):
                further.update(_short_values(str(name), value))
            elif isinstance(value, _PLAIN) and name != "":
                own[str(name)] = value
        return ChainMap(own, further) if further else own

    def shown(self) -> str:
        """The fields with the start of their values, for a message."""
        fields = [f"{name}={_shown(value, 40)}" for name, value in islice(self.values.items(), _MOST_SHOWN)]
        return ", ".join(fields) + ", ..." * (len(self.values) > _MOST_SHOWN)


def _short_values(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """The value, or those inside it under their dotted names."""
    if isinstance(value, dict) and name.count(".") < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _short_values(f"{name}.{key}", inner)
    elif isinstance(value, _PLAIN) and len(str(value)) <= _LONGEST_VALUE:
        yield name, value


def read_records(
    path: str,
    columns: Mapping[str, str],
    beside: Callable[[Mapping[str, object]], None] | None = None,
    parsed: Iterable[tuple[str, Any]] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each raw record with its place in the file.

    A list wrapped in an object, as in `{"data": [...]}`, is opened, and `beside` gets the object's other fields.
    So is an object of records by their ids, as in `{"7": {...}}`.
    With `parsed`, only those values of a JSON file are read, each given with its place.
    The dotted names of `columns` become fields, and a record with a list of questions becomes one for each.
    """
    may_nest = "question" in columns or any("." in name for name in columns.values())
    for place, values in _stored_records(path, columns, beside, parsed):
        if isinstance(values, dict) and (may_nest or type(values.get("question")) is list or _pairs(tuple(values))):
            yield from _each_question(place, flattened(values, columns), columns)
        else:
            yield place, values


def flattened(values: dict[Any, Any], columns: Mapping[str, str]) -> dict[Any, Any]:
    """The record with each object or list on the way to a dotted name of `columns` replaced by its members.

    So `qa.0.question` gives the fields `qa.0.question`, `qa.0.answer` and `qa.1`. Without the number, a list of
    objects gives parallel lists: `qa.question` and `qa.answer`. So do `question1`, `answer1`, `question2` and so on.
    """
    values = dict(values)
    if "question" not in columns and (pairs := _pairs(tuple(values))):
        cells = [(values.pop(question), values.pop(answer)) for question, answer in pairs]
        asked = [pair for pair in cells if any(cell not in (None, "") for cell in pair)]
        values |= {"question": [question for question, _ in asked], "answer": [answer for _, answer in asked]}
    for name in columns.values():
        parts = name.split(".")
        for depth, part in enumerate(parts[1:], 1):
            keys = {_fold(key): key for key in values}
            head = keys.get(_fold(".".join(parts[:depth])))
            if head is None or _fold(name) in keys:
                continue
            inner = parsed_text(values[head]) if isinstance(values[head], str) else values[head]
            if not inner:
                values[name] = None if part.isdecimal() else inner
            elif members := _members(inner, by_number=part.isdecimal()):
                del values[head]
                values |= {f"{head}.{key}": member for key, member in members.items()}
    return values


@lru_cache(maxsize=64)
def _pairs(keys: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The fields of each question and its answer, if there are several."""
    names = _by_folded_name(keys)
    numbers = [match[1] for name in names if (match := re.fullmatch(r"question(\d*)", name))]
    pairs = [(names[f"question{n}"], names[f"answer{n}"]) for n in numbers if f"answer{n}" in names]
    return pairs if len(pairs) == len(numbers) > 1 else []


def _members(value: object, by_number: bool) -> Mapping[Any, Any]:
    if not isinstance(value, list):
        return value if isinstance(value, dict) else {}
    if by_number:
        return dict(enumerate(value))
    if not all(isinstance(item, dict) for item in value):
        return {}
    return {key: [item.get(key) for item in value] for key in dict.fromkeys(chain.from_iterable(value))}


def _each_question(place: str, values: dict[Any, Any], columns: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Each question gets its item of every list that is as long, but all the images, and options that are shared."""
    record = Record(values, columns)
    asked = record.look("question")
    questions = [] if asked == "[]" else as_texts(asked)
    if asked is None or questions == [asked] or any(isinstance(item, dict) for item in questions):
        yield place, values
        return
    lists = {name: as_cell_list(value) for name, value in values.items() if as_cell_list(value) != [value]}
    parallel = {name: items for name, items in lists.items() if len(items) == len(questions)}
    parallel.pop(record.field_for("image"), None)
    if not isinstance(next(iter(lists.get(shared := record.field_for("options", "choices"), ())), None), list | dict):
        parallel.pop(shared, None)
    if (answers := record.field_for("answer")) and answers not in parallel:
        count = len(as_cell_list(values[answers]))
        yield place, DataError(f"its {len(questions)} questions do not match the {count} items of `{answers}`.")
        return
    for number in range(len(questions)):
        yield f"{place}, question {number + 1}", values | {name: items[number] for name, items in parallel.items()}


def _stored_records(
    path: str,
    columns: Mapping[str, str],
    beside: Callable[[Mapping[str, object]], None] | None,
    parsed: Iterable[tuple[str, Any]] | None,
) -> Iterator[tuple[str, Any]]:
    if storage.suffix(path) in columnar.SUFFIXES:
        yield from columnar.read_rows(path)
    elif parsed is not None or is_json(path):
        for place, value in jsonfiles.read_values(path) if parsed is None else parsed:
            if keyed := _keyed(value, columns):
                if beside is not None:
                    beside({name: item for name, item in value.items() if name not in keyed})
                yield from ((f"record {name!r}", item) for name, item in keyed.items())
                continue
            if (inner := _unwrapped(value)) is None:
                yield place, value
                continue
            if beside is not None:
                beside({name: item for name, item in value.items() if item is not inner})
            yield from ((f"record {number}", item) for number, item in enumerate(inner, 1))
    elif header := _header(path, columns):
        yield from tables.read_rows(path, header)
    else:
        fix = tables.advice_on_tables([path]) or "Add a header, or name its columns with `columns: {image: FIELD}`."
        raise DataError(f"{path}: found neither JSON nor a header row with known column names. {fix}")


def peek(path: str, columns: Mapping[str, str], ignore: Ignore | None = None) -> Record:
    """The first record, for telling formats apart; an empty one if it cannot be had cheaply."""
    value: Any = None
    try:
        if storage.suffix(path) in columnar.SUFFIXES:
            value = next(columnar.read_rows(path), (None, None))[1]
        elif is_json(path):
            value = _first_json_record(path, columns)
        elif header := _header(path, columns):
            value = dict.fromkeys(header.names)
    except DataError:
        pass
    return Record(Fields(flattened(value, columns) if isinstance(value, dict) else {}, "", ignore), columns)


def _first_json_record(path: str, columns: Mapping[str, str]) -> Any:
    value = jsonfiles.first_value(path)
    if keyed := _keyed(jsonfiles.first_member(path) if value is None else value, columns):
        return next(iter(keyed.values()))
    return jsonfiles.first_wrapped(path, _WRAPPERS) if value is None else (_unwrapped(value) or [value])[0]


def is_json(path: str) -> bool:
    return storage.suffix(path) in (".json", ".jsonl", ".ndjson") or head(path).lstrip("\ufeff[ \n\t").startswith('{"')


def _header(path: str, columns: Mapping[str, str]) -> tables.Header | None:
    known = {*map(_fold, columns.values()), *(name for names in _FOLDED.values() for name in names)}
    # A .txt is more often a note than a table, and prose may well hold one such word between commas.
    return tables.find_header(path, known, least=2 if storage.suffix(path) == ".txt" else 1)


def _unwrapped(value: object) -> list[Any] | None:
    if not isinstance(value, dict) or value.keys().isdisjoint(_WRAPPERS):
        return None
    for name in _WRAPPERS:
        inner = value.get(name)
        if isinstance(inner, list) and inner and isinstance(inner[0], dict):
            record = Record(value)
            own = any(record.has(role) for role in ("turns", "question", "caption", "boxes", "rejected"))
            firsts = (first for item in value.values() for first in as_list(item)[:1])
            names_image = any(isinstance(first, str) and is_image_or_pdf(first) for first in firsts)
            return None if (own and name != "data") or names_image else inner
    return None


def _keyed(value: object, columns: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The records of an object that holds them by id or by image, each with its key as a field; else nothing."""
    if not isinstance(value, dict) or not isinstance(first := next(iter(value.values()), None), dict):
        return {}
    outer, inner, name = Record(value, columns), Record(first, columns), next(iter(value))
    if any(map(outer.has, ("id", "image", "turns", "question", "caption", "rejected"))):
        return {}
    by_image = is_image_or_pdf(name) and not inner.has("image")
    captioned = inner.has("caption") and (by_image or inner.has("image"))
    if not (captioned or any(map(inner.has, ("turns", "question", "questions", "rejected")))):
        return {}
    role = "image" if by_image else "id"
    return {
        name: item if Record(item, columns).has(role) else {columns.get(role, role): name, **item}
        for name, item in value.items()
        if isinstance(item, dict) and not first.keys().isdisjoint(item)
    }


def _shown(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def as_id(value: object) -> str:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, tables.Cell) and re.fullmatch(r"\d+\.0", value):  # As pandas writes a column with gaps.
        value = value[:-2]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise DataError(f"an id must be text or a number, not {_shown(value)}.")
    return str(value).strip()


def as_text(value: object, what: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str | int | float):
        raise DataError(f"the {what} must be text, not {_shown(value)}.")
    return str(value)


def as_number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except DataError:
        raise
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise DataError(f"{what} must be a number, not {_shown(value)}.")
    return number


def as_flag(value: object, what: str) -> bool:
    text = str(value).strip().lower()
    if value is None or text in ("", "false", "no", "unspecified"):
        return False
    return text in ("true", "yes") or as_number(value, what) != 0


def as_list(value: object) -> list[Any]:
    """A list as it is, nothing as an empty list, and anything else as a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def parsed_text(text: str) -> list[Any] | dict[Any, Any] | None:
    """The list or object that a text spells in JSON or in Python's manner, or None."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(text)
            except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                continue
            if isinstance(value, list | dict):
                return value
    return None


def as_cell_list(value: object) -> list[Any]:
    """As `as_list`, and a list that a spreadsheet cell holds as text, `["a", "b"]` or `['a', 'b']`, is opened."""
    parsed = parsed_text(value) if isinstance(value, str) else None
    return parsed if isinstance(parsed, list) else as_list(value)


def as_texts(value: object) -> list[Any]:
    """One text or several. Only a table's cell is opened, and only if it is a list of quoted strings."""
    items = as_cell_list(value) if isinstance(value, tables.Cell) else as_list(value)
    return [value] if isinstance(value, str) and not (items and all(isinstance(i, str) for i in items)) else items


def as_numbers(value: object, what: str, count: int | None = None) -> tuple[float, ...]:
    if type(value) is list and count in (None, len(value)) and _PLAIN_NUMBERS.issuperset(map(type, value)):
        with suppress(OverflowError):
            if math.isfinite(sum(numbers := tuple(map(float, value)))):
                return numbers
    items = [number for item in as_cell_list(value) for number in as_list(item)]
    if count is not None and len(items) != count:
        raise DataError(f"{what} must be {count} numbers, not {_shown(value)}.")
    return tuple(as_number(item, what) for item in items)

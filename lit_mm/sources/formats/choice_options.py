"""The options of a multiple-choice record: a list, a mapping of letters, or one column for each."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from lit_mm.errors import DataError
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.records import Record, as_id, as_text, parsed_text
from lit_mm.sources.parsing.tables import fold

_LISTS = ("options", "choices", "answer_choices", "answer_options", "choice_list", "candidates", "endings")
_COLUMN = re.compile(r"(option|choice|opt|op|ending|candidate|mcanswer|answer(?=[a-j]$)|a(?=\d)|)([a-j]|\d\d?)")
_LETTERED = re.compile(r"[(\[]?([A-Za-z])(?:[)\]][.:]?\s*|[.:]\s+|[.:](?=\w\w)|[、．：]\s*|\s-\s|$)(.*)", re.DOTALL)
_IN_A_SERIES = re.compile(r"(.+?)[ _-]?(\d\d?|(?<=[ _-])[A-Za-z]|(?<=[a-z])[A-Z])")
GAP = "nan"
"""What an empty cell becomes where pandas has made a column into text."""


@dataclass(frozen=True, slots=True)
class Options:
    texts: tuple[str, ...]
    fields: tuple[str, ...]
    """Those that hold them."""
    labels: tuple[str, ...] = ()
    """The dataset's own name for each, in upper case, where it gives one."""
    numbers: bool = False
    """Whether they are written as numbers, not as text."""

    @property
    def vaguely_named(self) -> bool:
        """Whether their fields often hold something else, as `a` and `b` do."""
        return fold(self.fields[0]) in ("a", "a0", "candidates")


def has_option_fields(record: Record) -> bool:
    """Also where they are empty, as in an open question among multiple-choice ones."""
    return any(map(record.has, _LISTS)) or bool(_columns(tuple(record.values)))


def option_fields(record: Record) -> tuple[str, ...]:
    if (name := record.field_for(*_LISTS)) is not None:
        return (str(name),)
    return tuple(name for name in _columns(tuple(record.values)) if record.has(name))


def options_of(record: Record) -> Options | None:
    """None for an open question."""
    fields, value = option_fields(record), record.opened(*_LISTS)
    if value is None:
        value = [None if cell == GAP else cell for cell in map(record.values.get, fields)]
    try:
        labels, items = _labelled(value)
        texts = [_text(item) for item in items]
        while texts and not texts[-1]:
            texts.pop()
        if not texts:
            return None
        if "" in texts:
            raise DataError(f"option {texts.index('') + 1} is empty, and a later one is not.")
        if not 2 <= len(texts) <= len(ascii_uppercase):
            raise DataError(f"a question needs a list of 2 to 26 options, not {len(texts)}: {texts[0][:60]!r}.")
    except DataError as error:
        raise DataError(f"{error} {as_open_question(fields)}") from None
    own_labels = tuple(as_id(label).strip("().").upper() for label in labels[: len(texts)])
    numbers = any(isinstance(item, int | float) for item in items[: len(texts)])
    return Options(_without_letters(texts), fields, own_labels, numbers)


def possible_options(record: Record) -> Iterator[Options]:
    """Each list, and each series of columns such as `alt1`, `alt2`, that has the form of options. None is used."""
    series: dict[str, dict[str, object]] = {}
    for name, value in record.values.items():
        if name in record.values.hidden or value in (None, ""):
            continue
        inner = parsed_text(value) or value if isinstance(value, str) else value
        if isinstance(inner, list | Mapping) or (isinstance(inner, str) and "\n" in inner):
            yield from _if_options((str(name),), inner)
        elif match := _IN_A_SERIES.fullmatch(str(name)):
            series.setdefault(match[1], {})[name] = value
    for columns in series.values():
        yield from _if_options(tuple(columns), list(columns.values()))


def _if_options(fields: tuple[str, ...], value: object) -> Iterator[Options]:
    with suppress(DataError):
        if options := options_of(Record({"options": value})):
            yield replace(options, fields=fields)


def as_open_question(fields: Sequence[str]) -> str:
    return f"To read the question without options, set `ignore: [{', '.join(fields)}]`."


@lru_cache(maxsize=64)
def _columns(names: tuple[Any, ...]) -> tuple[str, ...]:
    """Fields such as A, B, C or option1, option2, in their order."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if (match := _COLUMN.fullmatch(re.sub(r"[().]", "", fold(name)))) and (match[1] or match[2].isalpha()):
            families.setdefault(match[1], {})[match[2]] = name
    for stem in sorted(families, reverse=True):
        found = families[stem]
        for places in (list("abcdefghij"), [str(n) for n in range(0 if "0" in found or stem == "a" else 1, 27)]):
            places = places[: len(found)]
            if len(found) > 1 and set(places) == set(found):
                return tuple(found[place] for place in places)
    return ()


def _labelled(value: object) -> tuple[list[Any], list[Any]]:
    """The labels, if there are any, and the options."""
    if isinstance(value, str):
        lines = [line.strip() for line in value.splitlines() if line.strip()]
        return [], lines if _without_letters(lines) != tuple(lines) else [value]
    if isinstance(value, Mapping):
        inner = Record(value)
        if isinstance(texts := inner.get("text"), list):
            labels = inner.get("label") or []
            if not isinstance(labels, list) or len(labels) not in (0, len(texts)):
                raise DataError("the options' `label` and `text` are not lists of one length.")
            return labels, texts
        keys = list(_columns(tuple(value)))
        if len(keys) == len(value):
            return [], [value[key] for key in keys]
        if not all(re.fullmatch(r"\(?([A-Za-z]|\d\d?)[.)]?", str(key)) for key in value):
            raise DataError(f"the options must be named by letters or numbers, not {', '.join(map(str, value))}.")
        keys = sorted(value, key=lambda key: (len(str(key)), str(key)))
        return keys, [value[key] for key in keys]
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, Mapping) for item in items):
        records = [Record(item) for item in items]
        if any(item.look("text", "value", "content") is None for item in records):
            raise DataError("an option has no `text`.")
        labels = [item.get("label", "key", "letter") for item in records]
        return [] if None in labels else labels, [item.get("text", "value", "content") for item in records]
    return [], items


def _text(item: object) -> str:
    if isinstance(item, float) and math.isnan(item):  # A gap, as pandas writes it.
        return ""
    return str(item) if isinstance(item, bool) else as_text(item, "option").strip()


def _without_letters(texts: Sequence[str]) -> tuple[str, ...]:
    """Only where every option starts with the letter of its own place. One that is nothing else stays that letter."""
    bare = []
    for letter, text in zip(ascii_uppercase, texts, strict=False):
        match = _LETTERED.fullmatch(text)
        if not match or match[1].upper() != letter or _is_file_name(text):
            return tuple(texts)
        bare.append(match[2].strip() or match[1])
    return tuple(bare)


def _is_file_name(text: str) -> bool:
    """The `a` of `a.png` is no option's letter."""
    return re.fullmatch(r"\w\.\w{2,4}", text) is not None and (text[0].islower() or is_image(text))

"""What a record's fields seem to hold, by their names and values, and the `columns` that would read them so."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from lit_mm.sources.images import is_image_or_pdf
from lit_mm.sources.parsing.records import Record, as_cell_list, as_list, parsed_text
from lit_mm.sources.parsing.tables import fold

_KINDS = {
    "question": r"(?!has|is|num).*question|problem|query|queries|prompt|instruction|q",
    "answer": r"(?!has|is|num).*answer|solution|groundtruth|gt|gold|response|output|completion|target|ans",
    "label": r"(gold|gt)?label",
    "category": r"(.*(label|class(es)?|category|species|breed)|categories|tag)(name|id)?",
    "phrase": r"(ref|referring)?(expression|phrase|sentence|sent|statement|claim|hypothesis)",
    "place": r"(gt|target|click)?(point|polygon|region|rect|([a-z]|bounding)?boxe?)(2d|xyxy|xywh)?",
    "axis": r"(click|point|center|bbox|box|c)?x(min|center)?",
    "region": r"encodedpixels|rle|.*(segmentation|polygon|bbox|keypoint|landmark|coord).*|mask(path|file|rle)"
    r"|(top|bottom|left|right|start|end|min|max|cent(er|re))+x",
    "crowd": r"(is)?crowd|isgroupof",
    "difficult": r"(is)?(difficult|ignored?)",
    "score": r"confidence|conf|score|probability|prob|(is)?(correct|match|present)",
    "objection": r"(is|has)?(foil|negative|wrong|incorrect|hallucinat(ed|ion))",
    "annotator": r"(annotator|labell?er|rater|radiologist)(id|name)?|(rad|reader|worker)id",
    "about": r".*(id|name|url|path|source|licen[cs]e|author|credit|copyright|date|time|exif)",
}
_KIND = re.compile("|".join(rf"(?P<{kind}>(?:{names})s?(?:text|str|en|\d)?)" for kind, names in _KINDS.items()))
_QUESTION_MARK = re.compile(r"\?(\s|$)|\N{FULLWIDTH QUESTION MARK}")
_VERDICT = re.compile(r"true|false|yes|no|[01]|entailment|neutral|contradiction", re.IGNORECASE)
_TRUTHS = {"true": 1, "yes": 1, "desirable": 1, "false": 0, "no": 0, "undesirable": 0}
_ROW_OF_NUMBERS = re.compile(r"[\[(\s]*(-?[\d.]+[\])]*[\s,;]+[\[(]*){3}-?\d")
_ENDS_IN_X = re.compile(r".*[_ -]x\d*", re.IGNORECASE)
_NEEDS_NO_QUOTES = re.compile(r"[^\W\d][\w. -]*")
SIDES = frozenset(("w", "width", "xmax", "x2"))
"""Fields that make a box of a record's x and y."""
_MOST_DEPTH, _MOST_ITEMS = 3, 4
OTHER = "other"
FLAGS = "crowd", "difficult"
PLACES = "place", "axis", "region"


class Kinds:
    """A record's fields at any depth, but those that are ignored. The first objects of a list stand for all."""

    def __init__(self, record: Record, *, only_unread: bool = False) -> None:
        self.record = record
        self.fields: dict[str, dict[str, Any]] = {}
        """By kind, then by dotted name: the value."""
        read = record.values.read if only_unread else ()
        for key, value in record.values.items():
            if key not in read:
                self._add(str(key), value)
        for name, value in (others := self.fields.get(OTHER, {})).items():
            if name.lower().endswith("left") and name[:-4].lower() + "top" in map(str.lower, others):
                self.fields.setdefault("axis", {})[name] = value

    def _add(self, name: str, value: Any) -> None:
        ignore = self.record.values.ignore
        if value is None or value == "" or (ignore and ignore.covers_part_of(name, ".")):
            return
        kind = kind_of(name)
        if isinstance(value, str) and value[0] in "[{" and kind != "about":
            value = parsed_text(value) or value
        first = _first_item(value)
        if isinstance(first, dict) and "bytes" not in first and not (kind in PLACES and _are_numbers(first)):
            for item in as_list(value)[:_MOST_ITEMS] if name.count(".") < _MOST_DEPTH else ():
                for key, inner in item.items() if isinstance(item, dict) else ():
                    self._add(f"{name}.{key}", inner)
            return
        if kind in FLAGS and 1 not in map(as_share, as_list(value)):
            return
        is_unlike_text = kind in ("question", "phrase") and not isinstance(first, str)
        is_file = kind in ("question", "phrase", "answer") and holds_image(first)
        if is_unlike_text or is_file or (kind == "place" and not isinstance(value, list | dict)):
            kind = OTHER
        if kind == OTHER and isinstance(value, str) and _ROW_OF_NUMBERS.match(value):
            kind = "region"
        self.fields.setdefault(kind, {}).setdefault(name, value)

    def names(self, *kinds: str, test: Callable[[Any], object] | None = None) -> Iterator[str]:
        for kind in filter(self.fields.__contains__, kinds):
            yield from (name for name, value in self.fields[kind].items() if test is None or test(value))

    def first(self, *kinds: str, test: Callable[[Any], object] | None = None) -> str | None:
        return next(self.names(*kinds, test=test), None)

    def prose(self) -> str | None:
        """A field of no kind that holds several words."""
        return self.first(OTHER, test=lambda value: _is_text(value) and _first_item(value).count(" ") > 1)


@lru_cache(maxsize=4096)
def kind_of(name: str) -> str:
    match = _KIND.fullmatch(fold(name.rpartition(".")[2]))
    return str(match.lastgroup) if match else "region" if _ENDS_IN_X.fullmatch(name) else OTHER


def _first_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _are_numbers(values: Mapping[Any, Any]) -> bool:
    return all(isinstance(value, int | float) for value in values.values())


def _is_text(value: object) -> bool:
    return isinstance(_first_item(value), str)


def is_box(value: object) -> bool:
    return len(first if isinstance(first := _first_item(value), list | dict) else as_list(value)) == 4


def asks(value: object) -> bool:
    return isinstance(first := _first_item(value), str) and _QUESTION_MARK.search(first) is not None


def is_verdict(value: object) -> bool:
    return value is not None and _VERDICT.fullmatch(str(value).strip()) is not None


def as_share(value: Any) -> float:
    """A number however it is written, with 1 for true and 0 for false. Anything else is NaN."""
    try:
        return float(_TRUTHS.get(str(value).strip().lower(), value))
    except (TypeError, ValueError, OverflowError):
        return math.nan


def holds_image(value: object) -> bool:
    if isinstance(first := _first_item(value), Mapping):
        return "bytes" in first
    return isinstance(first, bytes) or (isinstance(first, str) and is_image_or_pdf(first))


def advice(record: Record) -> str:
    """The sentence with the `columns` under which the record seems to make sense. Empty if there are none."""
    return f"Set {columns_line(record, proposal)}." if (proposal := proposed_columns(record)) else ""


def columns_line(record: Record, more: Mapping[str, str]) -> str:
    """The entry's `columns` with more roles, as it is to be written."""
    pairs = [f"{role}: {as_yaml(name)}" for role, name in {**record.columns, **more}.items()]
    return f"`columns: {{{', '.join(pairs)}}}`"


def as_yaml(name: str) -> str:
    return name if _NEEDS_NO_QUOTES.fullmatch(name) else repr(name)


def proposed_columns(record: Record) -> dict[str, str]:
    """The field for each role that the usual names leave empty or fill wrongly."""
    kinds = Kinds(record)
    roles = _label_roles(record, kinds)
    images = [] if record.has("image") or _is_chat(record) else list(kinds.names(*kinds.fields, test=holds_image))
    if len(images) > 1 and "question" not in roles:
        return {}  # Only a question or a chat shows several.
    if len(images) == 1:
        roles = {"image": images[0], **roles}
    elif "question" in roles and not record.has("image"):
        roles["image_id"] = next((name for name in kinds.names("about") if fold(name).endswith(".imageid")), None)
    elif not (images or record.has("image") or record.has("image_id") or _is_chat(record)):
        roles = {"image_id": record.field_for("id"), **roles} if roles.get("boxes") and record.has("id") else {}
    open_roles = {role: name for role, name in roles.items() if not record.is_named(role)}
    return {role: name for role, name in open_roles.items() if name and name != record.field_for(role)}


def _is_chat(record: Record) -> bool:
    return isinstance(_first_item(as_cell_list(record.look("turns", "prompt", "contents", "chosen"))), dict)


def _label_roles(record: Record, kinds: Kinds) -> dict[str, str | None]:
    answer = record.field_for("answer") or kinds.first("answer")
    if _is_chat(record):
        return {"answer": answer or kinds.first("label")}
    text, label = record.field_for("caption"), kinds.first("label")
    question = record.field_for("question") or kinds.first("question", test=asks) or kinds.first("question")
    question = question or (text if asks(record.look("caption")) else kinds.first(OTHER, test=asks))
    phrase = question or kinds.first("phrase")
    if (place := kinds.first(*PLACES)) and not (question and answer):
        return _box_roles(record, kinds, place, phrase or (None if label else text))
    if answer or (label and (phrase or text or is_verdict(record.look("label")))):
        hypothesis = [None, *kinds.names("phrase")][-1]  # Of two sentences, the first is the premise.
        question = question or hypothesis or text or kinds.prose()
    elif question and question != text and not text and not record.has("question"):
        is_asked = any(kinds.names("question", OTHER, test=asks))
        question = question if is_asked else None  # A prompt alone is what the image was made from.
    if question:
        nested = (name for name in kinds.names(OTHER, test=_is_text) if _are_siblings(name, question))
        return {"question": question, "answer": answer or label or next(nested, text if text != question else None)}
    if text:
        return {}
    if caption := phrase or kinds.first("answer", test=_is_text) or (None if label else kinds.prose()):
        return {"caption": caption}
    return {} if record.has("image_id") else {"categories": kinds.first("label", "category", "answer")}


def _box_roles(record: Record, kinds: Kinds, place: str, phrase: str | None) -> dict[str, str | None]:
    box = record.field_for("boxes") or kinds.first("place", "region", test=is_box)
    if not (box or ("." not in place and record.has_any(SIDES))):
        return {}
    if phrase:
        return {"boxes": box, "phrase": phrase}
    texts = (name for name in kinds.names("about", OTHER, test=_is_text) if _are_siblings(name, place))
    flags = {role: kinds.first(role) for role in FLAGS}
    return {"boxes": box, "categories": kinds.first("label", "category") or next(texts, None), **flags}


def _are_siblings(name: str, other: str) -> bool:
    """Whether they are two fields of one nested object."""
    return name != other and "." in name and name.rpartition(".")[0] == other.rpartition(".")[0]

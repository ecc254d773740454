"""Which options a record's answer means. It may be a letter, an option's text, or an index from 0 or from 1.

Each of these is a *reading*, named as the `columns` role that asks for it. Where several readings fit a record and
differ, those are kept that fit the whole file.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from lit_mm.errors import DataError
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import tracked
from lit_mm.sources.formats.choice_options import Options, as_open_question, options_of, possible_options
from lit_mm.sources.parsing.records import RECORD_SUFFIXES, Record, as_cell_list, as_text, read_records
from lit_mm.sources.parsing.tables import Cell, fold
from lit_mm.sources.source import Source

LETTER, TEXT, FROM_0, FROM_1 = READINGS = ("option_letter", "option_text", "index_from_0", "index_from_1")
_ANSWER_FIELDS = (
    *("answer_idx", "answer_index", "answer_key", "answer_letter", "answer_label", "correct_choice_idx"),
    *("correct_choice", "correct_option", "correct_index", "correct_idx", "correct_answer_idx", "correct_answer_index"),
    *("correct_answer_num", "correct_answer", "correct_answers", "cop", "answer"),
)
_VAGUE_FIELDS = ("label", "labels", "correct", "gold", "target", "gt_answer", "gt", "ground_truth")
"""They hold the answer only in a record that has none of the others."""
_PICKERS = frozenset(map(fold, (*_ANSWER_FIELDS, *_VAGUE_FIELDS)))
_WITHHELD = ("?", "-1", "hidden")
"""What test sets write in place of an answer."""
_POINTER = re.compile(r"(?i:option |choice )?\(?([A-Za-z]|\d\d?)[.)]?|[A-Z](, ?[A-Z])+")
_NEEDS_NO_OPTIONS = re.compile(r"(?i:\bhow many\b|\bnumber of\b|\bcount\b)|\bA[.):].*\bB[.):]", re.DOTALL)
"""A question that asks for a count, or lists its options itself."""
_ENOUGH = 30
"""Among so many answers that count from 0, one would be 0."""

Readings = dict[str, tuple[int, ...]]


def correct_options(
    source: Source, file: str, record: Record, options: Options, elsewhere: str | None = None
) -> tuple[int, ...]:
    """Their indexes in the answer's order, or none. `elsewhere` is the answer that another file gives."""
    name, value, readings = _read(record, options, source.columns, elsewhere)
    if value is None:
        return ()
    stated = any(role in source.columns for role in READINGS)
    if not stated and (len(set(readings.values())) > 1 or set(readings) == {FROM_1}):
        survey = survey_of(source, file)
        fitting = survey.fitting(value)
        narrowed = {reading: found for reading, found in readings.items() if reading in fitting}
        readings = _by_type(narrowed or readings, value, options)
        from_list = len(options.fields) == 1 or options.fields[0].endswith("0")
        typed = not isinstance(_items(value)[0], str)
        if narrowed and set(readings) == {FROM_0, FROM_1} and typed and from_list and 0 < survey.answers < _ENOUGH:
            source.notes[
                f"`{name}` is taken to count from 0, as a list's indexes do. If 1 is the first option, "
                f"set `columns: {{{FROM_1}: {name}}}`"
            ] = 1
            del readings[FROM_1]
        elif set(readings) == {FROM_1} and FROM_1 not in fitting:
            raise DataError(f"the {name} {value!r} is past the last option, and other records do not count from 1.")
        elif set(readings) == {FROM_1}:
            source.notes[f"`{name}` counts from 1, as it reaches the number of options and is never 0"] = 1
    if len(set(readings.values())) > 1:
        ways = [f"`columns: {{{reading}: {name}}}` for {_shown(found, options)}" for reading, found in readings.items()]
        raise DataError(f"the {name} {value!r} can mean several options. Set {', or '.join(ways)}.")
    return next(iter(readings.values()))


def _shown(indexes: tuple[int, ...], options: Options) -> str:
    return " and ".join(repr(options.texts[index][:30]) for index in indexes)


def _by_type(readings: Readings, value: object, options: Options) -> Readings:
    """Outside a table's cells, a number beside options that are text is an index, and text in quotes is text."""
    first = _items(value)[0]
    if TEXT not in readings or LETTER in readings or isinstance(value, Cell) or options.numbers:
        return readings
    if isinstance(first, str):
        return {TEXT: readings[TEXT]}
    return {key: found for key, found in readings.items() if key != TEXT} if FROM_0 in readings else readings


def _read(
    record: Record, options: Options, columns: Mapping[str, str], elsewhere: str | None = None
) -> tuple[str, Any, Readings]:
    """The answer's field, its value or None, and the readings that fit this record."""
    stated = [role for role in READINGS if role in columns]
    for role in stated:
        if not record.has(role):
            record.need(role)
    roles = stated or (["answer"] if "answer" in columns else [*_ANSWER_FIELDS])
    if not stated and "answer" not in columns and not any(map(record.has, roles)):
        roles = [*_VAGUE_FIELDS]
    name = str(record.field_for(*roles) or "answer")
    value = elsewhere if record.field_for(*roles) is None else record.get(*roles)
    if not _items(value):
        return name, None, {}
    readings = {key: found for key, found in _readings(value, options).items() if not stated or key in stated}
    if not readings and str(value).strip().lower() in _WITHHELD:
        return name, None, {}
    if not readings:
        raise DataError(
            f"the {name} {str(value)[:60]!r} is not a letter, an index or the text of one of the "
            f"{len(options.texts)} options. {as_open_question(options.fields)}"
        )
    other = record.field_for("answer")
    if not stated and other not in (None, name) and (meant := _readings(record.look("answer"), options).values()):
        readings = {key: found for key, found in readings.items() if set(found) in map(set, meant)}
        if not readings:
            raise DataError(f"the {name} {value!r} and the {other} {record.look('answer')!r} are different options.")
        record.get("answer")
    return name, value, readings


def _items(value: object) -> list[Any]:
    return [item for item in as_cell_list(value) if item is not None and str(item).strip()]


def _readings(value: object, options: Options) -> Readings:
    """Of one answer, or of several that are all to be chosen."""
    if not isinstance(value, list | Mapping) and (whole := _readings_of_one(value, options)):
        return {reading: (index,) for reading, index in whole.items()}
    items = _items(value)
    if items == [value] and isinstance(value, str):
        joined = re.fullmatch(r"[A-Z]+", value) and (
            list(value) == sorted(set(value)) or sorted(value) == list(ascii_uppercase[: len(options.texts)])
        )
        items = list(value) if joined else re.split(r"\s*(?:,? and |[,;&|])\s*|(?<=\b\w) (?=\w\b)", value.strip())
    if len(items) == len(options.texts) and all(item in (0, 1) for item in items):  # A flag for each option.
        if len(items) == 2 and not isinstance(items[0], bool):
            return {}  # They may as well be two indexes.
        flagged = tuple(index for index, item in enumerate(items) if item)
        return {LETTER: flagged} if flagged else {}
    each = [_readings_of_one(item.get("answer") if isinstance(item, Mapping) else item, options) for item in items]
    shared = [reading for reading in READINGS if each and all(reading in one for one in each)]
    found = {reading: tuple(dict.fromkeys(one[reading] for one in each)) for reading in shared}
    # Answers that repeat and differ are people's votes, not a set of options.
    return {reading: indexes for reading, indexes in found.items() if len(indexes) in (1, len(items))}


def _readings_of_one(value: object, options: Options) -> dict[str, int]:
    text, count = as_text(value, "answer").strip(), len(options.texts)
    labels, found = options.labels or tuple(ascii_uppercase[:count]), {}
    bare = re.sub(r"^(?:option|choice|answer)[ _]?", "", text, flags=re.IGNORECASE).strip("()[].: ")
    if bare.upper() in labels and (isinstance(value, str) or not bare.isdigit() or labels[0] == "0"):
        found[LETTER] = labels.index(bare.upper())
    elif re.fullmatch(r"\d{1,2}(\.0)?", text):
        number = int(float(text))
        places = {FROM_0: number, FROM_1: number - 1}
        found |= {reading: index for reading, index in places.items() if 0 <= index < count}
    elif (lettered := re.fullmatch(r"\(?(\w)[.):]\s*(.+)", text, re.DOTALL)) and lettered[1].upper() in labels:
        index = labels.index(lettered[1].upper())
        found |= {LETTER: index} if _loose(lettered[2]) == _loose(options.texts[index]) else {}
    if text in options.texts:
        found[TEXT] = options.texts.index(text)
    elif LETTER not in found:
        spellings = {_loose(text), _loose(str(value))}  # `true` is also "yes".
        similar = [index for index, option in enumerate(options.texts) if _loose(option) in spellings]
        found |= {TEXT: similar[0]} if len(similar) == 1 else {}
    return found


def _loose(text: str) -> str:
    return re.sub(r"\.$|(?<=\d)\.0$", "", " ".join(text.casefold().split()))


def answers_in_words(record: Record, options: Options) -> list[str]:
    """The record's answers, if it lists several and they can be understood without the options."""
    items = [
        Record(item).look("answer") if isinstance(item, Mapping) else item for item in _items(record.look("answer"))
    ]
    if len(items) < 2 or not all(isinstance(item, str) for item in items):
        return []
    each = [_readings_of_one(item, options) for item in items]
    return [] if all(one and (LETTER in one or TEXT not in one) for one in each) else items


def has_votes(record: Record, options: Options) -> bool:
    """Whether its answers are those of several people, who wrote them out. A set of options does not repeat one."""
    words = answers_in_words(record, options)
    return len(set(words)) < len(words) or (bool(words) and record.has("multiple_choice_answer"))


def pointed_at(record: Record) -> Iterator[Options]:
    """What an open question's answer may be a letter or an index of, in fields that are not known to hold options."""
    items = _items(record.look("answer"))
    if len(items) != 1 or not _POINTER.fullmatch(text := str(items[0]).strip()):
        return
    if _NEEDS_NO_OPTIONS.search(str(record.look("question"))):
        return
    taken = {record.field_for(role) for role in ("answer", "question", "image", "weights", "boxes", "points")}
    for options in possible_options(record):
        found = _readings(text, options)
        if (
            found
            and TEXT not in found
            and (LETTER in found or not options.numbers)
            and taken.isdisjoint(options.fields)
        ):
            yield options


def field_that_picks_an_answer(record: Record) -> str | None:
    """A field such as `correct_answer` that names one of the record's `answers`, which are then its options."""
    if len(_items(answers := record.look("answer"))) < 2:
        return None
    own = record.field_for("answer")
    names = [
        name for name in record.values if fold(name) in _PICKERS and name != own and name not in record.values.hidden
    ]
    for name in names:
        with suppress(DataError):
            options = options_of(Record({"options": answers}))
            if options is None or len(set(options.texts)) < len(options.texts):
                return None
            picked = _readings(dict.get(record.values, name), options)
            is_best_of_several = fold(name) == "answer" and TEXT in picked
            if not is_best_of_several and any(len(indexes) < len(options.texts) for indexes in picked.values()):
                return str(name)
    return None


@dataclass
class Survey:
    """What all the records of a file show."""

    has_images: bool = False
    has_options: bool = False
    has_votes: bool = False
    answers: int = 0
    misfits: int = 0
    """Records whose options cannot be read, or whose answer is none of them."""
    filled: Counter[str] = field(default_factory=Counter)
    """For each field, the open questions that have a value in it."""
    pointed_at: Counter[str] = field(default_factory=Counter)
    """For each field, the open questions whose answer may be a letter or an index of it."""
    fits: dict[str, set[str]] = field(default_factory=dict)
    """For each kind of value, the readings that fit every answer of that kind."""

    def fitting(self, value: object) -> set[str]:
        """The readings that fit the whole file or, in a file of mixed habits, all answers of this value's kind."""
        if _kind(value) not in self.fits:
            return set(READINGS)
        return set.intersection(*self.fits.values()) or self.fits[_kind(value)]


def _kind(value: object) -> str:
    first = _items(value)[0]
    if not isinstance(first, str):
        return "number"
    return "digits" if re.fullmatch(r"[\d.,; ]+", first) else "words"


def survey_of(source: Source, file: str) -> Survey:
    return source.once(_survey, file)


def _survey(source: Source, file: str) -> Survey:
    survey, columns = Survey(), source.columns
    if storage.suffix(file) not in RECORD_SUFFIXES:  # A tar shard's records each stand alone.
        return survey
    for _, values in read_records(file, columns):
        try:
            _add(survey, Record(tracked(values, "", source.ignored), columns), columns)
        except DataError:  # It is reported when the record itself is read.
            survey.misfits += 1
    return survey


def _add(survey: Survey, record: Record, columns: Mapping[str, str]) -> None:
    survey.has_images |= record.has("image") or record.has("image_id")
    options = options_of(record)
    if options is None:
        survey.filled.update(name for name, value in record.values.items() if value not in (None, "", []))
        survey.pointed_at.update(found.fields[0] for found in pointed_at(record))
        return
    survey.has_options = True
    survey.has_votes |= has_votes(record, options)
    _, value, readings = _read(record, options, columns)
    if readings:
        survey.answers += 1
        survey.fits.setdefault(_kind(value), set(READINGS)).intersection_update(readings)

"""A chat has no place for a question's options but its text, so options beside it would be lost."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from lit_mm.errors import DataError
from lit_mm.samples import Message
from lit_mm.sources.diagnostics.accounting import tracked
from lit_mm.sources.formats.chats.layouts import question_columns
from lit_mm.sources.formats.choice_options import has_option_fields, options_of
from lit_mm.sources.parsing.records import Record, as_cell_list
from lit_mm.sources.source import Source

_LONE_LETTER = re.compile(r"\W*([A-Za-z])\W*")
_NAMED_LETTER = re.compile(r"(?:^\W*|(?i:answer|option|choice)(?: is)?\W+|\()([A-Z])(?:[.):,<*]|$)", re.MULTILINE)
_INDEX = re.compile(r"\W*\d\d?\W*")
_LABELS = [re.compile(rf"(?<![a-z0-9]){letter}(?:[.):\]、．：）]| -)|^{letter}\s", re.I | re.M) for letter in "ab"]


def doubt_unshown_options(source: Source, record: Record, turns: Sequence[Message]) -> None:
    answers = [turn.text.strip() for turn in turns if turn.role == "assistant"]
    if not answers:
        return
    asked = "\n".join(turn.text for turn in turns if turn.role != "assistant")
    fields, texts = _options(source, record)
    unknown = not fields and _LONE_LETTER.fullmatch(answers[-1]) is not None
    if unknown:
        fields, texts = _unused_list(record)
    if not fields or all(label.search(asked) for label in _LABELS):
        return
    columns = question_columns(record)
    by_letter = any(_is_letter(answer, texts) for answer in answers)
    if not by_letter:
        if unknown or all(text.casefold() in asked.casefold() for text in texts):
            return
        if not columns and not any(_is_option(answer, texts) for answer in answers):
            return
    fix = "Write them into the question"
    if columns:
        columns |= {"options": fields[0]} if unknown else {}
        pairs = ", ".join(f"{role}: {field}" for role, field in columns.items())
        fix = f"To read it as multiple choice, set `columns: {{{pairs}}}`"
    names = ", ".join(fields)
    cause = f"seems to list options that the question does not show{' with their letters' * by_letter}"
    source.doubt_field(names, f"{cause}. {fix}; to ask without them, set `ignore: [{names}]`.")


def _options(source: Source, record: Record) -> tuple[Sequence[str], Sequence[str]]:
    """The fields and the texts. They are read from a copy, as the chat does not use them."""
    if not has_option_fields(record):
        return (), ()
    try:
        options = options_of(Record(tracked(dict(record.values), "", source.ignored), source.columns))
    except DataError:  # Settings for generation are also called `options`.
        return (), ()
    return (options.fields, options.texts) if options else ((), ())


def _unused_list(record: Record) -> tuple[Sequence[str], Sequence[str]]:
    for name, value in record.values.items():
        if name not in record.values.read and name not in record.values.hidden:
            items = list(value.values()) if isinstance(value, dict) and "A" in value else as_cell_list(value)
            if len(items) > 1 and all(isinstance(item, str) for item in items):
                return (str(name),), items
    return (), ()


def _is_letter(answer: str, options: Sequence[str]) -> bool:
    found = _LONE_LETTER.fullmatch(answer) or _NAMED_LETTER.search(answer)
    return found is not None and found[1].upper() in ascii_uppercase[: len(options)] and answer not in options


def _is_option(answer: str, options: Sequence[str]) -> bool:
    """Whether it is the number of one, or holds its words."""
    spelt = (re.search(rf"(?<!\w){re.escape(text)}(?!\w)", answer, re.IGNORECASE) for text in options)
    return _INDEX.fullmatch(answer) is not None or any(spelt)

"""KTO's verdict on a record's last answer, and how it is told from a class that is also called `label`."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from lit_mm.runtime.seeding import stable_hash
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import Ignore, tracked
from lit_mm.sources.diagnostics.doubts import doubt_field
from lit_mm.sources.formats.chats.flags import ALIKE, as_switch
from lit_mm.sources.formats.chats.refusals import refusal
from lit_mm.sources.parsing.records import RECORD_SUFFIXES, Record, as_cell_list, read_records
from lit_mm.sources.parsing.tables import Cell
from lit_mm.sources.source import Source

VERDICTS = "true", "false", "desirable", "undesirable"


def is_desirable(source: Source, file: str, record: Record) -> bool:
    """A `label` that is a number is a class, except in TRL's layout. So is one that only repeats the answers."""
    if (tag := record.get("kto_tag")) is not None:
        if (switch := as_switch(tag)) is None:
            raise refusal(record, "kto_tag", f"is {str(tag)[:30]!r}, not true or false", ALIKE)
        return switch
    label = record.look("label")
    word, switch = str(label).strip().lower(), as_switch(label)
    if switch is None or not (record.has("completion") or word in VERDICTS):
        return True
    name = record.field_for("label")
    if not word.endswith("desirable") and _labels_are_classes(source, file, record):
        source.notes[f"`{name}` is taken for a class. If it says which answers are desirable, call it `kto_tag`"] = 1
        return True
    if word == "false" and isinstance(label, str) and not isinstance(label, Cell) and record.has("turns"):
        cause = f"is the text {label!r}, which may be a class, or mark the answer as undesirable. For the latter"
        doubt_field(source, name, f"{cause}, set `task: chat`; to {ALIKE}, set `ignore: [{name}]`.")
    record.get("label")
    return switch


def _labels_are_classes(source: Source, file: str, record: Record) -> bool:
    if storage.suffix(file) not in RECORD_SUFFIXES:  # A tar shard's records each stand alone.
        return _are_classes([record])
    return _file_has_classes(file, tuple(source.columns.items()), source.ignored)


@lru_cache(maxsize=1)
def _file_has_classes(file: str, roles: tuple[tuple[str, str], ...], ignore: Ignore) -> bool:
    """Each source has an `Ignore` of its own, so a file is read anew for each source."""
    rows = (values for _, values in read_records(file, dict(roles)) if isinstance(values, dict))
    return _are_classes(Record(tracked(values, "", ignore), dict(roles)) for values in rows)


def _are_classes(records: Iterable[Record]) -> bool:
    """Whether there are more than two, or else no question has both and they follow from the answers.

    They follow where each answer begins with its label's meaning, or each number has one answer of its own.
    """
    labels_by_question: dict[int, str] = {}
    answers_by_label: dict[str, str] = {}
    spelt = literal = numbered = True
    for label, question, answer in _labelled(records):
        if re.fullmatch(r"[2-9]|[1-9]\d+", label):
            return True
        opening = re.split(r"\W", answer, maxsplit=1)[0]
        spelt &= as_switch(opening) == as_switch(label)
        literal &= opening == label
        numbered &= answers_by_label.setdefault(label, answer) == answer and label not in VERDICTS
        if not (spelt or numbered) or labels_by_question.setdefault(question, label) != label:
            spelt = numbered = False
            if label in VERDICTS:  # Among numbers, a third class may yet come.
                break
    return (spelt or numbered) and (literal or len(set(answers_by_label.values())) > 1)


def _labelled(records: Iterable[Record]) -> Iterator[tuple[str, int, str]]:
    """Each label with a hash of what is asked, and the last answer."""
    for record in records:
        if (label := record.look("label")) is None:
            continue
        turns = [*as_cell_list(record.look("turns")), *as_cell_list(record.look("completion", "response", "output"))]
        answer = turns.pop() if turns else ""
        while answer and isinstance(answer, dict | list):
            answer = answer[0] if isinstance(answer, list) else Record(answer).look("value", "content", "text")
        asked = [turns, *map(record.look, ("image", "video", "question", "prompt", "instruction", "input"))]
        yield str(label).strip().lower(), stable_hash(repr(asked)), str(answer).strip().lower()

"""What says whether an answer is trained on: a turn's flags, and KTO's verdict on a record's last answer."""

import re
from collections.abc import Iterable, Iterator

from lit_mm.runtime.seeding import stable_hash
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import tracked
from lit_mm.sources.diagnostics.field_kinds import as_share
from lit_mm.sources.parsing.records import RECORD_SUFFIXES, Record, as_cell_list, read_records
from lit_mm.sources.parsing.tables import Cell, fold
from lit_mm.sources.source import Source

_TRAINS_IF = {
    **dict.fromkeys(("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "do_train", "compute_loss"), True),
    "masked": False,
}
_SPANS = "train_detail", "training_detail"
_FOLDED = frozenset(map(fold, (*_TRAINS_IF, *_SPANS)))
_ALIKE = "train on every answer alike"
VERDICTS = "true", "false", "desirable", "undesirable"


def _as_switch(value: object) -> bool | None:
    """None for a value that is neither on nor off."""
    return {1.0: True, 0.0: False}.get(as_share(value))


def is_trained(turn: Record) -> bool:
    """Of an answer, or of a part of one."""
    if not turn.has_any(_FOLDED):
        return True
    for name in _SPANS:
        if turn.look(name):
            raise turn.refusal(name, "marks spans of an answer, and only whole turns can be left out", _ALIKE)
    trained = True
    for name, trains_if in _TRAINS_IF.items():
        if (value := turn.get(name)) is None:
            continue
        if (switch := _as_switch(value)) is None:
            cause = f"is {str(value)[:30]}, and an answer is either trained on or not: write 1 or 0"
            raise turn.refusal(name, cause, f"{_ALIKE}, even those that it turns off")
        trained &= switch == trains_if
    return trained


def accept_untrained(turn: Record) -> None:
    """Other turns than answers never carry loss. A flag that agrees counts as used, and any other is named."""
    if turn.has_any(_FOLDED):
        for name, trains_if in _TRAINS_IF.items():
            if _as_switch(turn.look(name)) == (not trains_if):
                turn.get(name)


def is_desirable(source: Source, file: str, record: Record) -> bool:
    """KTO's verdict on the record's last answer, which is true where the record has none.

    A `label` that is a number is a class, except in TRL's layout. So is one that only repeats the answers.
    """
    if (tag := record.get("kto_tag")) is not None:
        if (switch := _as_switch(tag)) is None:
            raise record.refusal("kto_tag", f"is {str(tag)[:30]!r}, not true or false", _ALIKE)
        return switch
    label = record.look("label")
    word, switch = str(label).strip().lower(), _as_switch(label)
    if switch is None or not (record.has("completion") or word in VERDICTS):
        return True
    name = record.field_for("label")
    if not word.endswith("desirable") and _labels_are_classes(source, file, record):
        source.notes[f"`{name}` is taken for a class. If it says which answers are desirable, call it `kto_tag`"] = 1
        return True
    if word == "false" and isinstance(label, str) and not isinstance(label, Cell) and record.has("turns"):
        cause = f"is the text {label!r}, which may be a class, or mark the answer as undesirable. For the latter"
        source.doubt_field(name, f"{cause}, set `task: chat`; to {_ALIKE}, set `ignore: [{name}]`.")
    record.get("label")
    return switch


def _labels_are_classes(source: Source, file: str, record: Record) -> bool:
    if storage.suffix(file) not in RECORD_SUFFIXES:  # A tar shard's records each stand alone.
        return _are_classes([record])
    return source.once(_file_has_classes, file)


def _file_has_classes(source: Source, file: str) -> bool:
    rows = (values for _, values in read_records(file, source.columns) if isinstance(values, dict))
    return _are_classes(Record(tracked(values, "", source.ignored), source.columns) for values in rows)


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
        spelt &= _as_switch(opening) == _as_switch(label)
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

"""Signs that a field which a reader passed over could be the label, or could change it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from lit_mm.samples import Object, Sample
from lit_mm.sources.diagnostics.field_kinds import (
    FLAGS,
    OTHER,
    PLACES,
    SIDES,
    Kinds,
    advice,
    as_share,
    as_yaml,
    asks,
    is_box,
    is_verdict,
    kind_of,
    proposed_columns,
)
from lit_mm.sources.parsing.records import Record, as_cell_list
from lit_mm.sources.parsing.tables import fold

QUESTION = "seems to hold what is asked, and would not be shown"
ASKS = "holds questions, which would not be asked"
ANSWER = "may be the label, and would not be trained on"
NO_LABEL = "is not read, and without it there is no label"
PLACE = "says where the label applies, and would not be read"
BOX = "holds the box of the label, and would not be read"
FLAG = "marks boxes that are not to be trained on, and would not be read"
SCORE = "speaks against the label, which would be trained on as true"
VERDICT = "may say whether the text is true, and all would be trained on"
OF_LABELS = ANSWER, NO_LABEL, PLACE, BOX, FLAG, SCORE, VERDICT
"""The signs that do not matter where labels are not used."""
SIGNS = QUESTION, ASKS, *OF_LABELS
BY_MAJORITY = ASKS, VERDICT
"""Those that any dataset shows in some records, and that count only where most do."""

_NO_COLUMNS = "No `columns` can read it: use columns xmin, ymin, xmax and ymax, or write chats with `<points>`."
_POINTS_AT = re.compile(r"\b(th(e|is|at)|given) (\w+ )?(region|bounding box|point)\b|\bwhat is (this|here)\?", re.I)
"""A question about a place that its words do not give."""


def passed_over(
    record: Record, sample: Sample, boxed: Sequence[Object] | None, repeats: bool
) -> tuple[str, str] | None:
    """The first sign that the sample does not explain its record, with the field that shows it.

    `boxed` are its objects, if it was read as a record of boxes. `repeats`: the last record had the same image.
    """
    signs = _signs(record, Kinds(record, only_unread=True), sample, boxed, repeats)
    return next(((sign, name) for sign, name in signs if name), None)


def _signs(
    record: Record, unread: Kinds, sample: Sample, boxed: Sequence[Object] | None, repeats: bool
) -> Iterator[tuple[str, str | None]]:
    if sample.turns:
        if not any(turn.role == "assistant" for turn in sample.turns):
            yield NO_LABEL, unread.first("answer", "label")
    elif sample.question is not None:
        yield from _beside_question(record, unread, sample)
    elif boxed is not None:
        yield FLAG, unread.first(*FLAGS)
        if not record.has("phrase"):
            yield QUESTION, unread.first("question", "phrase")
            is_one_nameless_box = [item.category for item in boxed] == ["object"]
            yield QUESTION, record.field_for("caption") if is_one_nameless_box else None
    elif not (sample.captions or sample.objects or sample.absent or sample.words or sample.document):
        proposed = list(proposed_columns(record).values()) if unread.fields else []
        yield NO_LABEL, proposed[-1] if proposed else unread.first("place", "axis", "question")
    elif not (record.is_named("caption") or record.is_named("text")):
        if not record.is_named("categories"):
            yield from _beside_description(record, unread, repeats)
        if record.look("caption") is None:
            yield BOX, unread.first("place", test=is_box)
            yield PLACE, unread.first(*(PLACES if sample.objects else ("place", "axis")))
    yield SCORE, speaks_against(record)


def _beside_question(record: Record, unread: Kinds, sample: Sample) -> Iterator[tuple[str, str | None]]:
    if not sample.answers:
        yield NO_LABEL, unread.first("answer", "label", "place") or record.field_for("text")
    elif unread.fields and not record.is_named("answer"):
        yield VERDICT, None if is_verdict(sample.answers[0].text) else unread.first("label", test=is_verdict)
        if _POINTS_AT.search(sample.question or ""):
            yield PLACE, _outermost(record, unread.names("place"))


def _beside_description(record: Record, unread: Kinds, repeats: bool) -> Iterator[tuple[str, str | None]]:
    """Of a caption, a class or the words in the image."""
    text, label = record.field_for("caption"), record.look("label")
    yield QUESTION, unread.first("question")
    yield ASKS, text if asks(record.look("caption")) else unread.first(OTHER, test=asks)
    yield ANSWER, unread.first("answer", test=lambda value: text or not str(value).isdecimal())  # Not a class's code.
    if text is None:
        yield QUESTION, unread.first("phrase")
        yield VERDICT, unread.prose() if str(label).lower() in ("true", "false") else None
    else:
        yield ANSWER, record.field_for("label") if fold(text) == "text" else None
        yield VERDICT, record.field_for("label") if is_verdict(label) else None
        # Nested boxes are those of other things, and the only box of an image is its crop.
        is_crop = record.has_any(SIDES) and not repeats
        yield PLACE, _outermost(record, unread.names("place") if is_crop else unread.names("place", "axis"))


def speaks_against(record: Record) -> str | None:
    """An unread field such as `confidence: 0` or `is_foil: true`, which says that the label is not true."""
    ignore = record.values.ignore
    for name in judging(tuple(record.values)):
        if name not in record.values.read and not (ignore and ignore.covers_part_of(record.values.path_of(name), ".")):
            shares = map(as_share, as_cell_list(dict.get(record.values, name)))
            if any(share < 0.5 if kind_of(name) == "score" else share == 1 for share in shares):
                return name
    return None


@lru_cache(maxsize=256)
def judging(names: tuple[object, ...]) -> list[str]:
    """Those that may say whether a label is true."""
    return [name for name in map(str, names) if kind_of(name) in ("score", "objection")]


def _outermost(record: Record, names: Iterable[str]) -> str | None:
    """The first that is a field of the record itself."""
    return next((name for name in names if name in record.values), None)


def explanation(record: Record, sign: str, name: str, sample: Sample) -> str:
    """The cause of a sign, and what to set. A line that would most likely give wrong labels is not spelt out."""
    fix = "" if sign == SCORE or sample.answers or proposed_columns(record).keys() <= {"image"} else advice(record)
    value = str(record.look(name)).strip().lower()
    if sign in (SCORE, VERDICT) and value in ("0", "1", "true", "false", "yes", "no") and not record.values.path:
        yes, no = ("1", "0") if value.isdecimal() else ("true", "false")
        wanted = no if kind_of(name) == "objection" else yes
        fix += f" To keep only the true records, set `where: {{{as_yaml(name)}: {wanted}}}`."
    if kind_of(name) in ("place", "axis") and not (fix or sample.answers):
        fix = f"{_NO_COLUMNS} If it is no label, use `ignore`."
    elif sign == ASKS and name == record.field_for("caption"):
        fix += " If they are captions, name the field as the `caption`."
    elif sign == NO_LABEL or (sign == QUESTION and not (sample.captions or sample.objects)):
        fix += " If it is no label, list it under `ignore`."
    else:
        fix = _NO_COLUMNS if sign == PLACE and sample.objects and not fix else fix
        kinds = ("question", "answer") if sign in (QUESTION, ANSWER) else ("region",) * (sign == PLACE)
        alike = Kinds(record, only_unread=True).names(*kinds)
        paths = map(record.values.path_of, (name, *alike))
        names = dict.fromkeys([*(record.values.ignore.patterns if record.values.ignore else ()), *paths])
        fix += f" To go on without it, set `ignore: [{', '.join(map(as_yaml, names))}]`."
    return f"`{name}` {sign}. The record has: {record.shown()}. {fix.strip()}"

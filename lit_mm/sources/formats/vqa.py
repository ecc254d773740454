"""Questions and answers: plain and multiple-choice records, TextVQA and DocVQA, and VQAv2's pair of files."""

import posixpath
import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Answer, ImageRef, Sample
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.doubts import REFUSED_SHARE
from lit_mm.sources.formats.choice_answers import (
    READINGS,
    answers_in_words,
    correct_options,
    field_that_picks_an_answer,
    has_votes,
    pointed_at,
    survey_of,
)
from lit_mm.sources.formats.choice_options import (
    GAP,
    Options,
    as_open_question,
    has_option_fields,
    option_fields,
    options_of,
)
from lit_mm.sources.formats.llava import asks_in_turns
from lit_mm.sources.formats.question_images import has_numbered_tags, images_of, place_numbered, with_option_images
from lit_mm.sources.index.serialise import content_key
from lit_mm.sources.parsing.records import Record, as_list, as_numbers, as_text, as_texts
from lit_mm.sources.source import Reader, Source

Answered = Mapping[str, tuple[tuple[Answer, ...], Mapping[str, Any]]]
"""The answers and spare fields that an annotations file gives, by the question's id."""
_BOX_INDEXES = frozenset(("boxesseq", "answerboxesseq", "expression", "phrase"))
"""Shikra's fields, by their folded names."""


class Vqa(Reader):
    task = "vqa"
    provides = ("question", "answers")

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.record_files if _kind(source, file)]

    def files(self, source: Source) -> list[str]:
        """Naming one file of an official pair brings in the other."""
        files = super().files(source)
        for file in list(files):
            halves = [f"{storage.parent(file)}/{name}" for name in storage.list_folder(storage.parent(file)).files]
            halves = [half for half in halves if half not in files and _pair_name(half) == _pair_name(file)]
            files += [half for half in halves if _pair_name(file) and _kind(source, half) != _kind(source, file)]
        return files

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        answer_files = [file for file in files if _kind(source, file) == "answers"]
        if len(answer_files) == len(files):
            raise DataError(f"{files[0]} holds answers without questions. Put the questions file beside it.")
        answered: dict[str, tuple[tuple[Answer, ...], Mapping[str, Any]]] = {}
        source.conditions.are_for_samples = bool(answer_files)
        for file in answer_files:
            answered.update(source.each_record(file, _annotation))
        for file in files:
            if file not in answer_files:
                yield from source.each_record(file, partial(vqa_sample, source, file, answered=answered))


def _annotation(record: Record) -> tuple[str, tuple[tuple[Answer, ...], Mapping[str, Any]]]:
    return record.key(), (_answers(record, "answer"), record.others("id", "answer"))


def _kind(source: Source, file: str) -> str | None:
    record = source.peek(file)
    if record.has("question") or _asks(record):
        is_of_boxes = record.has("boxes") and (record.has_any(_BOX_INDEXES) or not record.has("answer"))
        return None if is_of_boxes or not _asks(record) else "questions"
    return "answers" if record.has("question_id") and record.has("answer") else None


def _pair_name(file: str) -> str | None:
    """What `v2_OpenEnded_mscoco_val2014_questions.json` and `v2_mscoco_val2014_annotations.json` share."""
    name, count = re.subn(r"questions|annotations", "", posixpath.basename(file).lower())
    return name.replace("openended_", "") if count else None


def is_question(record: Record) -> bool:
    """Whether a record of a container, such as a Parquet file or a tar shard, is a question."""
    return record.look(_question_role(record)) is not None and _asks(record)


def _asks(record: Record) -> bool:
    """A question whose only answer is a `response`, or the `chosen` one of a pair, is a conversation."""
    if asks_in_turns(record):
        return False
    if record.has("question"):
        return record.has("answer") or not (record.has("response") or record.has("chosen"))
    if record.has("problem") and record.has("answer"):
        return not record.has("turns")
    return record.has("prefix") and record.has("suffix") and not (record.has("caption") or record.has("turns"))


def _question_role(record: Record) -> str:
    """PaliGemma's records call the question `prefix`, and the answer `suffix`. EasyR1's call it `problem`."""
    return next(filter(record.has, ("question", "prefix", "problem")), "question")


def vqa_sample(source: Source, file: str, record: Record, answered: Answered) -> Sample:
    key, role = record.key(), _question_role(record)
    question = as_text(record.need(role), "question").strip()
    hint = as_text(record.get("hint"), "hint").strip()
    likeliest = max(answered[key][0], key=lambda answer: answer.weight, default=None) if key in answered else None
    options, correct = _read_choices(source, file, record, likeliest.text if likeliest else None)
    fields = record.others("id", "image", role, "answer", *(("suffix",) if role == "prefix" else ()))
    answers = () if options else _answers(record, *_open_answer_roles(source, record))
    if answered and not answers and not (correct and record.look("answer") is not None):
        if key in answered:
            answers, fields = answered[key][0], _joined(answered[key][1], fields)
        elif not correct:
            raise DataError(f"question {key} is not in the annotations file.")
    if correct:
        answers = (Answer(", ".join(ascii_uppercase[index] for index in correct)),)
    images = images_of(source, file, record)
    texts, placed = [question, "" if hint == GAP else hint, *(options.texts if options else ())], images
    if has_numbered_tags(texts) and not _tags_are_text(source, texts):
        texts, placed = place_numbered(texts, images)
    texts, placed = with_option_images(source, file, texts, placed)
    if options and images and not key and (written := as_written(source, record, images)):
        key = content_key(written)  # So it does not depend on which option the answer is taken to mean.
    return Sample(
        key,
        tuple(placed),
        question=texts[0].strip(),
        answers=answers,
        fields=fields,
        # An option that was only the tag of a figure in the one picture is known by its letter.
        options=tuple(text.strip() or letter for text, letter in zip(texts[2:], ascii_uppercase, strict=False)),
        correct=correct,
        hint=texts[1].strip(),
    )


def _joined(*parts: Mapping[str, Any]) -> Mapping[str, Any]:
    """The fields of several records, with the two maps of each kept apart. The last record prevails."""
    joined = ChainMap[str, Any]({}, {})
    for part in parts:
        for ours, theirs in zip(joined.maps, part.maps if isinstance(part, ChainMap) else [part], strict=False):
            ours.update(theirs)
    return joined


def as_written(source: Source, record: Record, images: Sequence[ImageRef]) -> Sample | None:
    """The record as an open question, with its tags and its answer taken for plain text. None if it cannot be one."""
    unread = Record(dict(record.values), source.columns)  # What is read of this copy does not count as used.
    with suppress(DataError):
        question = as_text(unread.need("question"), "question").strip()
        return Sample(unread.key(), tuple(images), question=question, answers=_answers(unread, "answer"))
    return None


def _open_answer_roles(source: Source, record: Record) -> list[str]:
    """An open question among multiple-choice ones has its answer in the same field as they do."""
    if _question_role(record) == "prefix":
        return ["answer", "suffix"]
    stated = [role for role in READINGS if role in source.columns]
    among_choices = record.look("answer") is None and has_option_fields(record)
    return ["answer", *stated, *(("correct_answer", "label") if among_choices else ())]


def _tags_are_text(source: Source, texts: Sequence[str]) -> bool:
    return source.ignored.covers(*re.findall(r"<[^<>]*\d\|?>", " ".join(texts)))


def _answers(record: Record, *roles: str) -> tuple[Answer, ...]:
    value, weights = record.get(*roles), record.get("weights")
    if isinstance(value, Mapping) and not (Record(value).has("answer") or Record(value).has("text")):
        weights, value = list(value.values()), list(value)
    items = as_texts(value)
    if weights is None and items and all(isinstance(item, Mapping) and "weight" in item for item in items):
        weights = [item["weight"] for item in items]
    texts = [
        as_text(Record(item).get("answer", "text") if isinstance(item, Mapping) else item, "answer").strip()
        for item in items
    ]
    if weights is None:
        return tuple(Answer(text, votes / len(texts), votes) for text, votes in Counter(texts).items())
    shares: dict[str, float] = {}
    for text, weight in zip(texts, as_numbers(weights, "the answers' weights", len(texts)), strict=True):
        shares[text] = shares.get(text, 0.0) + weight
    if shares and (min(shares.values()) < 0 or not any(shares.values())):
        raise DataError("the answers' weights must not be negative, nor all 0.")
    return tuple(Answer(text, weight) for text, weight in shares.items())


def _read_choices(
    source: Source, file: str, record: Record, elsewhere: str | None
) -> tuple[Options | None, tuple[int, ...]]:
    """The options and the right ones, or none for an open question. `elsewhere` is another file's answer.

    Unless `columns` says so, it is a guess that a question is multiple choice. One in doubt is read as an open one.
    """
    guessed = not any(role in source.columns for role in ("options", *READINGS))
    try:
        options = options_of(record)
        if options is None:
            _doubt_unread_options(source, file, record)
            return None, ()
        if guessed and _are_votes(source, file, record, options):
            names = ", ".join(options.fields)
            source.notes[
                f"the answers are several people's, so the questions are read without their {names}. "
                f"Set `ignore: [{names}]` to silence this"
            ] += 1
            return None, ()
        correct = correct_options(source, file, record, options)
        if not correct and elsewhere is not None:
            correct = correct_options(source, file, record, options, elsewhere)
        if guessed and options.vaguely_named and (survey := survey_of(source, file)).misfits > survey.answers:
            raise DataError(f"most answers of the file are none of their options. {as_open_question(options.fields)}")
        return options, correct
    except DataError as error:
        survey = survey_of(source, file)
        is_odd_one = 0 < survey.misfits < REFUSED_SHARE * survey.answers  # The other records bear the guess out.
        if not guessed or is_odd_one or (record.look("answer") is None and elsewhere is None):
            raise
        names = ", ".join(option_fields(record))
        note = f"questions are read without their {names}, which the answer does not clearly fit"
        source.doubt(note, str(error), note=note)
        return None, ()


def _are_votes(source: Source, file: str, record: Record, options: Options) -> bool:
    return has_votes(record, options) or (bool(answers_in_words(record, options)) and survey_of(source, file).has_votes)


def _doubt_unread_options(source: Source, file: str, record: Record) -> None:
    for options in pointed_at(record):
        survey, first, names = survey_of(source, file), options.fields[0], ", ".join(options.fields)
        if 2 * survey.pointed_at[first] < survey.filled[first]:  # Most answers beside that field are of another kind.
            continue
        fix = f"Set `columns: {{options: {first}}}`." if names == first else "Rename them option1, option2 and so on."
        note = f"questions are read without {names}, which may be their options"
        cause = f"the answer {record.look('answer')!r} seems to choose among {names}, which would not be shown."
        source.doubt(note, f"{cause} {fix} {as_open_question(options.fields)}", note=note)
    answers, items = record.field_for("answer"), record.look("answer")

    def doubt_answers(field: str, fix: str) -> None:
        note = f"all {answers} are trained on, though {field} may say which is right"
        cause = f"{field} seems to say which of the {answers} is right, and all would be trained on."
        source.doubt(note, f"{cause} {fix}", note=note)

    if picker := field_that_picks_an_answer(record):
        doubt_answers(picker, f"Set `columns: {{options: {answers}, answer: {picker}}}`, or `ignore: [{picker}]`.")
    flags = (Record(item).field_for("correct", "is_correct") for item in as_list(items) if isinstance(item, Mapping))
    if (flag := next(filter(None, flags), None)) and not source.ignored.covers_part_of(f"{answers}.{flag}", "."):
        fix = f"Write them as `options` with an `answer`, or set `ignore: [{answers}.{flag}]`."
        doubt_answers(f"{answers}.{flag}", fix)

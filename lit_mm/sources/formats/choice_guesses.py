"""Whether a question is multiple choice, which is a guess unless `columns` says so.

A guess in doubt stops the run. Where the entry names its format or task, the question is read as an open one, with a
warning.
"""

from collections.abc import Mapping

from lit_mm.errors import DataError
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
from lit_mm.sources.formats.choice_options import Options, as_open_question, option_fields, options_of
from lit_mm.sources.parsing.records import Record, as_list
from lit_mm.sources.source import Source


def doubt(source: Source, refusal: str, warning: str) -> None:
    """Count the current record as one that is refused, or only warned of where the format or the task is named."""
    count, first = source.doubts.get(warning, (0, f"{source.where}: {refusal}"))
    source.doubts[warning] = count + 1, first
    source.notes[warning] += 1


def read_choices(
    source: Source, file: str, record: Record, elsewhere: str | None
) -> tuple[Options | None, tuple[int, ...]]:
    """The options and the right ones, or none for an open question. `elsewhere` is another file's answer."""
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
        doubt(source, str(error), f"questions are read without their {names}, which the answer does not clearly fit")
        return None, ()


def _are_votes(source: Source, file: str, record: Record, options: Options) -> bool:
    return has_votes(record, options) or (bool(answers_in_words(record, options)) and survey_of(source, file).has_votes)


def _doubt_unread_options(source: Source, file: str, record: Record) -> None:
    for options in pointed_at(record):
        survey, first, names = survey_of(source, file), options.fields[0], ", ".join(options.fields)
        if 2 * survey.pointed_at[first] < survey.filled[first]:  # Most answers beside that field are of another kind.
            continue
        fix = f"Set `columns: {{options: {first}}}`." if names == first else "Rename them option1, option2 and so on."
        doubt(
            source,
            f"the answer {record.look('answer')!r} seems to choose among {names}, which would not be shown. {fix} "
            f"{as_open_question(options.fields)}",
            f"questions are read without {names}, which may be their options",
        )
    answers, items = record.field_for("answer"), record.look("answer")
    if picker := field_that_picks_an_answer(record):
        doubt(
            source,
            f"{picker} seems to say which of the {answers} is right, and all would be trained on. "
            f"Set `columns: {{options: {answers}, answer: {picker}}}`, or `ignore: [{picker}]`.",
            f"all {answers} are trained on, though {picker} may say which is right",
        )
    flags = (Record(item).field_for("correct", "is_correct") for item in as_list(items) if isinstance(item, Mapping))
    if (flag := next(filter(None, flags), None)) and not source.ignored.covers_part_of(f"{answers}.{flag}", "."):
        doubt(
            source,
            f"{answers}.{flag} seems to say which of the {answers} is right, and all would be trained on. "
            f"Write them as `options` with an `answer`, or set `ignore: [{answers}.{flag}]`.",
            f"all {answers} are trained on, though {answers}.{flag} may say which is right",
        )

"""Shikra's records: referring expressions, and text whose markers point into a list of boxes or points."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lit_mm.samples import Message, Object, Sample
from lit_mm.sources.formats.box_rows import BoxRow, box_columns, box_row
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.formats.chats.turns import index_lists
from lit_mm.sources.formats.llava import chat_sample
from lit_mm.sources.formats.shapes import checked_box, make_object, stated_size
from lit_mm.sources.parsing.records import Record, as_cell_list, as_id, as_numbers, as_text, as_texts
from lit_mm.sources.source import Reader, Source

_GROUNDED_CAPTION = "Describe the image, and give the box of each object that you mention."


class Shikra(Reader):
    """Boxes are x0, y0, x1, y1 in pixels."""

    task = ("chat", "rec")
    provides = ("turns", "objects")
    takes_box_format = True

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.record_files if _is_shikra(source.peek(file))]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        rows = (row for file in files for row in source.each_record(file, partial(_sample, source, file)))
        return settled(source, rows)


def _is_shikra(record: Record) -> bool:
    located = record.has("boxes") or record.has("points") or record.has("target") or box_columns(record)
    return bool(located) and any(record.has(role) for role in ("turns", "phrase", "boxes_seq", "answer_boxes_seq"))


def _sample(source: Source, file: str, record: Record) -> Sample | BoxRow | None:
    if record.has("phrase") and (record.is_named("phrase") or source.box_format is not None or not record.has("boxes")):
        return box_row(source, file, record)
    target = Record(record.get("target")) if record.get("target") else record
    size = stated_size(target.get("width"), target.get("height"))
    if record.has("turns"):
        sample = chat_sample(source, file, record)
    else:
        name = record.get("image") or (
            f"{as_id(record.get('image_id'))}.jpg" if record.has("image_id") else record.need("image")
        )
        sample = Sample(record.key(), (source.image(name, file, size),), fields=record.others("id", "image", "phrase"))
        if record.has("phrase"):
            phrases = tuple(as_text(phrase, "expression").strip() for phrase in as_texts(record.need("phrase")))
            found = make_object(
                source, "", checked_box(*as_numbers(record.need("boxes"), "the box", 4)), phrases=phrases
            )
            return replace(sample, objects=(found,)) if found.box else None
        sample = replace(sample, turns=_turns(record))
    boxes = [checked_box(*as_numbers(box, "each box", 4)) for box in as_cell_list(target.get("boxes"))]
    points = [as_numbers(point, "each point", 2) for point in as_cell_list(target.get("points"))]
    if size and sample.images:
        sample = replace(sample, images=(replace(sample.image, width=size[0], height=size[1]), *sample.images[1:]))
    objects = tuple(Object("", box) for box in boxes)
    turns = with_box_markers(sample.turns)
    return replace(sample, turns=turns, objects=objects, points=tuple((x, y) for x, y in points))


def with_box_markers(turns: Sequence[Message]) -> tuple[Message, ...]:
    """A phrase between `<ph_st>` and `<ph_ed>` becomes a phrase with `<boxes>` after it."""
    return tuple(replace(turn, text=turn.text.replace("<ph_st>", "").replace("<ph_ed>", "<boxes>")) for turn in turns)


def _turns(record: Record) -> tuple[Message, ...]:
    if record.has("sentence"):
        return Message("user", _GROUNDED_CAPTION), Message(
            "assistant", as_text(record.get("sentence"), "sentence"), index_lists(record, "boxes_seq")
        )
    answer = record.get("cot_with_ans") or record.need("answer")
    return (
        Message("user", as_text(record.need("question"), "question"), index_lists(record, "question_boxes_seq")),
        Message("assistant", as_text(answer, "answer"), index_lists(record, "answer_boxes_seq")),
    )

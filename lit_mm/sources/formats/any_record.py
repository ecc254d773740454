"""Formats that are only containers: what a record is, is told by its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lit_mm.samples import Object, Sample
from lit_mm.sources.formats.box_rows import BoxRow, box_columns, box_row, class_field, has_nested_boxes
from lit_mm.sources.formats.captions import caption_sample
from lit_mm.sources.formats.chats.flags import VERDICTS
from lit_mm.sources.formats.chats.layouts import question_columns
from lit_mm.sources.formats.llava import chat_samples, is_chat
from lit_mm.sources.formats.ocr import ocr_samples
from lit_mm.sources.formats.preferences import is_pair, pair_samples
from lit_mm.sources.formats.vqa import is_question, vqa_sample
from lit_mm.sources.parsing.records import Record, as_cell_list, as_list, as_text, parsed_text
from lit_mm.sources.parsing.tables import fold
from lit_mm.sources.source import Source

TASKS = ("chat", "vqa", "ocr", "extract", "caption", "detection")
PROVIDES = ("turns", "answers", "words", "document", "captions", "objects")


def any_rows(source: Source, file: str, record: Record) -> Sequence[Sample | BoxRow]:
    """The record as the first kind that it fits. What it holds of other kinds stays unread, and so is named."""
    if source.wants_pairs and is_pair(record):
        return pair_samples(source, file, record)
    if record.is_named("phrase"):
        return [box_row(source, file, record)]
    if is_chat(record) and not _has_own_label(source, record):
        return chat_samples(source, file, record)
    if is_question(record):
        return [vqa_sample(source, file, record, {})]
    if record.look("words", "ground_truth") is not None:
        return ocr_samples(source, file, record)
    if record.look("boxes", "quads") is not None:
        return [box_row(source, file, record)]
    if box_columns(record) and (class_field(source, record) or not record.has("caption")):
        return [box_row(source, file, record)]
    if has_nested_boxes(source, record) and not _is_only_captioned(source, record):
        return [_with_nested_boxes(source, file, record)]
    return [_described(source, file, record)]


def _has_own_label(source: Source, record: Record) -> bool:
    """Whether an image has a class or named boxes, beside which a `prompt` and an `output` may be a model's guess."""
    label = record.look("categories")
    if label is None or record.has("question") or record.look("image") is None or not question_columns(record):
        return False
    if "categories" in source.columns or record.look("boxes", "quads") is not None:
        return True
    is_topic = fold(record.field_for("categories")) == "category"  # As instruction datasets sort their rows.
    return isinstance(label, str) and label.strip().lower() not in VERDICTS and not is_topic


def _is_only_captioned(source: Source, record: Record) -> bool:
    """Beside a caption, boxes without a known category stay unread, unless the user asks for them."""
    if not record.has("caption") or source.box_format is not None:
        return False
    objects = record.look("objects")
    first = next(iter(as_cell_list(parsed_text(objects) if isinstance(objects, str) else objects)), None)
    if isinstance(first, Mapping) and class_field(source, Record(dict(first), source.columns)):
        return False
    source.notes["the `objects` are not read. To read them, name their class with `columns: {categories: FIELD}`"] = 1
    return True


def _with_nested_boxes(source: Source, file: str, record: Record) -> BoxRow:
    row = box_row(source, file, record)
    if not record.has("caption"):
        return row
    described = _described(source, file, record)
    return replace(row, sample=replace(described, images=row.sample.images, objects=()), optional=True)


def _described(source: Source, file: str, record: Record) -> Sample:
    """An image with its caption, its class, both or neither."""
    if record.has("caption"):
        sample = caption_sample(source, file, record)
    else:
        images = tuple(source.image(name, file) for name in as_list(record.need("image")))
        sample = Sample(record.key(), images, fields=record.others("id", "image"))
    labels = as_list(record.look("categories"))
    is_spare_list = sample.captions and isinstance(record.look("categories"), list)
    if not labels or is_spare_list or not all(isinstance(label, str | int) for label in labels):
        return sample
    names = [source.class_name(as_text(label, "label").strip()) for label in as_list(record.get("categories"))]
    return replace(sample, captions=sample.captions or (", ".join(names),), objects=tuple(map(Object, names)))

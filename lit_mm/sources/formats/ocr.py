"""Text in images: SROIE and ICDAR files, FUNSD, Tesseract's TSV, plain .txt and .json pairs, and records."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from lit_mm.errors import DataError
from lit_mm.samples import Answer, Sample
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import Fields, use_whole
from lit_mm.sources.formats.annotation_files import paired_files
from lit_mm.sources.formats.captions import is_download_report
from lit_mm.sources.formats.words import donut_wrapper, from_json, from_text, has_boxes, read_words
from lit_mm.sources.parsing.jsonfiles import first_value, read_document
from lit_mm.sources.parsing.records import Record, as_cell_list, as_text, as_texts
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import first_line

_PAIRED = (".txt", ".csv", ".tsv", ".json")
_BARE_NUMBERS = re.compile(r"([-\d.]+,){7}[-\d.]+,?\s*")
"""A row with no text after its 8 numbers, as VisDrone's objects are."""


class Ocr(Reader):
    """All files named after one image make one sample, so SROIE's `box` and `key` folders are read together."""

    task = ("ocr", "vqa", "extract")
    provides = ("words", "document")
    loose = True

    def recognise(self, source: Source) -> list[str]:
        paired = list(paired_files(source, *_PAIRED))
        if any(_is_page(source, file) for file in paired[:20]):
            return paired
        named = ("words", "ground_truth", "transcript", "transcription")
        return [
            file
            for file in source.record_files
            if source.peek(file).has("image") and any(map(source.peek(file).has, named))
        ]

    def files(self, source: Source) -> list[str]:
        if not source.is_folder:
            return super().files(source)
        found = self.recognise(source) or list(paired_files(source, *_PAIRED))
        return source.of_split(found or [file for file in source.record_files if source.peek(file).has("text")])

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        pairs, by_image = paired_files(source, *_PAIRED), defaultdict(list)
        for file in files:
            if file in pairs:
                by_image[pairs[file]].append(file)
            elif has_boxes(file):
                raise DataError(f"{file}: no image is named after it. Set `images` to the folder of the images.")
            else:
                yield from chain.from_iterable(source.each_record(file, partial(ocr_samples, source, file)))
        for image, own in by_image.items():
            samples = [Sample(storage.stem(image), (source.paired_image(image),))]
            for file in own:
                samples[:1] = source.attempt(file, _with_file, source, samples[0], file) or samples[:1]
            yield from samples


def _is_page(source: Source, file: str) -> bool:
    if storage.suffix(file) != ".json":
        return has_boxes(file) and not _BARE_NUMBERS.fullmatch(first_line(file))
    # Chats, questions, LabelMe's shapes and img2dataset's reports are also saved under their image's name.
    record, content = source.peek(file), first_value(file)
    if isinstance(content, dict) and isinstance(next(iter(content.values()), None), dict):
        record = Record(content, source.columns)  # `peek` would take the objects inside it for records by id.
    other = any(map(record.has, ("turns", "question", "shapes", "annotations"))) or is_download_report(record)
    return first_line(file).startswith("{") and not other


def _with_file(source: Source, sample: Sample, file: str) -> list[Sample]:
    if storage.suffix(file) == ".json":
        with source.record(read_document(file)) as record:
            found = _with_json(source, sample, record.values)
    else:
        found = [replace(sample, words=read_words(source, file))]
    if (sample.words and found[0].words is not sample.words) or (
        sample.document and found[0].document is not sample.document
    ):
        raise DataError(f"another file describes {sample.image.name} already. Set `path` to the folder to use.")
    return found


def _with_json(source: Source, sample: Sample, content: Fields) -> list[Sample]:
    """FUNSD's form, a list of words or Donut's wrapper give words; any other object is the fields to extract."""
    record = Record(content)
    if isinstance(record.look("form"), list):
        lines = [as_cell_list(Record(item).get("words")) for item in record.get("form")]
        words = tuple(from_json(item, line) for line, items in enumerate(lines) for item in items)
        return [replace(sample, words=words)]
    if isinstance(record.look("words"), list):
        return [replace(sample, words=tuple(map(from_json, record.get("words"))))]
    if "gt_parse" not in content and isinstance(parses := content.get("gt_parses"), list):
        return _from_parses(source, sample, parses)
    inner = content.get("gt_parse", content)
    if isinstance(inner, dict) and isinstance(inner.get("text_sequence"), str):
        return [replace(sample, words=from_text(inner["text_sequence"]))]
    sample = replace(sample, document=json.dumps(use_whole(inner), ensure_ascii=False))
    is_question = inner is not content and isinstance(inner, dict) and set(inner) == {"question", "answer"}
    return _from_parses(source, sample, [inner]) if is_question else [sample]


def _from_parses(source: Source, sample: Sample, parses: Sequence[object]) -> list[Sample]:
    """Donut lists every right answer with its question. Each question makes a sample."""
    records = [Record(parse) for parse in parses]
    if not records:
        raise DataError("`gt_parses` is empty.")
    if not records[0].has("question"):
        for _ in records[1:]:
            source.leave_out("all but the first of `gt_parses` are left out")
        return [replace(sample, document=json.dumps(use_whole(parses)[0], ensure_ascii=False))]
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        texts = [as_text(text, "answer").strip() for text in as_texts(record.get("answer"))]
        answers[as_text(record.need("question"), "question").strip()].update(texts)
    return [
        replace(
            sample,
            question=question,
            answers=tuple(Answer(text, count / votes.total(), count) for text, count in votes.items()),
        )
        for question, votes in answers.items()
    ]


def ocr_samples(source: Source, file: str, record: Record) -> list[Sample]:
    images = tuple(source.image(name, file) for name in as_texts(record.need("image")))
    sample = Sample(record.key(), images, fields=record.others("id", "image", "text"))
    if len(images) > 1 and record.look("words") is not None:
        raise DataError(f"`words` are for one page, and the record has {len(images)} images. Give each a record.")
    if record.look("words") is not None:
        return [replace(sample, words=tuple(map(from_json, as_cell_list(record.opened("words")))))]
    value = record.get("text") if record.has("text") else record.need("text")
    if isinstance(value, Fields):
        return _with_json(source, sample, value)
    text = as_text(value, "text")
    if (content := donut_wrapper(text)) is None:
        return [replace(sample, words=from_text(text))]
    with source.record(content, record.values.path_of(record.field_for("text"))) as wrapper:
        return _with_json(source, sample, wrapper.values)

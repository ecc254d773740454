"""Captions in CSV, TSV, JSON and Parquet records, in Flickr's token files, and in a .txt beside each image."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Message, Sample
from lit_mm.sources import storage
from lit_mm.sources.class_lists import CODE
from lit_mm.sources.diagnostics.field_kinds import asks
from lit_mm.sources.diagnostics.passed_over import ASKS
from lit_mm.sources.formats.annotation_files import paired_files
from lit_mm.sources.formats.coco import coco_kind
from lit_mm.sources.images import IMAGE_SUFFIXES, place_of
from lit_mm.sources.parsing.records import Record, as_text, as_texts
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import first_line, read_text

_NAME = rf"[^\t\"]+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_TOKEN_LINE = re.compile(rf'("?)({_NAME})(?:\.\d)?(?:#\d+"?\s*([,;|]?)|"?([\t,;|]|$))\s*(.*)', re.IGNORECASE)
NEGATIVES = "negative_caption", "negative_captions", "neg_caption", "false_caption", "rejected_caption", "foil"
_COORDINATES = re.compile(r"(-?[\d.]+(e-?\d+)?[\s,]+){4}|imagesource:|gsd:")


class Captions(Reader):
    """Rows that name the same image make one sample with several captions, unless the task wants pairs.

    Where captions have negatives, `rejected` has one for each caption in the same order, empty if it has none.
    """

    task = "caption"
    provides = ("captions",)
    loose = True

    def recognise(self, source: Source) -> list[str]:
        tables = [file for file in source.record_files if _is_table(source, file) or _is_token_file(file)]
        pairs = [] if tables else list(paired_files(source, ".txt", ".caption"))
        return tables or ([] if any(_COORDINATES.match(first_line(file)) for file in pairs[:20]) else pairs)

    def files(self, source: Source) -> list[str]:
        if source.is_folder:
            return source.of_split(self.recognise(source) or list(paired_files(source, ".txt", ".caption")))
        return super().files(source)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        pairs = paired_files(source, ".txt", ".caption")
        by_image: dict[object, Sample] = {}
        for file in files:
            for sample in _samples(source, file, pairs):
                place = len(by_image) if source.wants_pairs else place_of(sample.image)
                if first := by_image.get(place):
                    sample = _merged(first, sample)
                by_image[place] = sample
        if any(file in pairs for file in files) and (bare := len(source.image_stems) - len(pairs)) > 0:
            source.notes["images without a caption file are left out"] += bare
        yield from by_image.values()


def _merged(first: Sample, second: Sample) -> Sample:
    rejected = (*_negatives(first), *_negatives(second)) if first.rejected or second.rejected else ()
    return replace(first, key=min(first.key, second.key), captions=first.captions + second.captions, rejected=rejected)


def _negatives(sample: Sample) -> tuple[Message, ...]:
    return sample.rejected or (Message("assistant", ""),) * len(sample.captions)


def _is_table(source: Source, file: str) -> bool:
    record = source.peek(file)
    other = any(record.has(role) for role in ("turns", "question", "boxes", "quads", "words"))
    return record.has("image") and record.has("caption") and not other and not coco_kind(file)


def _is_token_file(file: str) -> bool:
    """Rows of an image and a caption, with no header."""
    found = storage.suffix(file) in (".txt", ".token", ".tsv", ".csv") and _TOKEN_LINE.match(first_line(file).strip())
    return bool(found and found[5] and not _COORDINATES.search(found[5] + " "))


def _samples(source: Source, file: str, pairs: Mapping[str, str]) -> Iterator[Sample]:
    if file in pairs:
        image = source.paired_image(pairs[file])
        yield Sample(
            posixpath.splitext(image.name)[0],
            (image,),
            captions=(_bare_caption(source, read_text(file).strip(), file),),
        )
    elif _is_token_file(file):
        yield from source.each_line(file, partial(_from_token_line, source, file))
    else:
        yield from source.each_record(file, partial(caption_sample, source, file))


def _from_token_line(source: Source, file: str, line: str) -> Sample:
    found = _TOKEN_LINE.match(line)
    if found is None or "\t" in found[5]:
        raise DataError("expected an image's name and a caption. For more columns, add a header row.")
    text, quoting = found[5].strip(), found[1] or (found[3] or found[4] or "\t") in ",;"
    if quoting and re.fullmatch(r'"([^"]|"")*"', text):
        text = text[1:-1].replace('""', '"')
    return Sample(images=(source.image(found[2], file),), captions=(_bare_caption(source, text, source.where),))


def _bare_caption(source: Source, text: str, where: str) -> str:
    """A text with no field's name to say what it is. It may be a question, or the code of a class."""
    if asks(text):
        fix = "Write a table with the header `image,question,answer`. If they are captions, set `task: caption`."
        source.doubt(ASKS, f"it {ASKS}: {text[:60]!r}. {fix}", where=where)
    return source.class_name(text) if CODE.fullmatch(text) else text


def is_download_report(record: Record) -> bool:
    """Whether it tells how the download of one image went, as img2dataset writes beside its captions."""
    return all(map(record.has, ("key", "url", "status")))


def caption_sample(source: Source, file: str, record: Record) -> Sample:
    name = record.need("image")
    if record.get("filepath") and record.get("filename"):  # Karpathy's splits keep the folder apart.
        name = f"{record.get('filepath')}/{record.get('filename')}" if "." not in str(record.get("filepath")) else name
    if isinstance(name, list):
        if len(name) != 1:
            raise DataError(f"a caption needs one image, not {len(name)}. Use the llava format for several.")
        name = name[0]
    value = record.get("caption") if record.has("caption") else record.need("caption")
    captions = tuple(map(caption_text, as_texts(value))) or ("",)
    fields, rejected = record.others("id", "image", "caption"), _rejected(record, len(captions))
    return Sample(record.key(), (source.image(name, file),), captions=captions, fields=fields, rejected=rejected)


def _rejected(record: Record, count: int) -> tuple[Message, ...]:
    """A negative for each of `count` captions. Negatives that cannot be paired with them stay unread."""
    given = as_texts(record.look(*NEGATIVES))
    if len(given) not in (1, count) or not all(isinstance(text, str) for text in given):
        return ()
    negatives = tuple(Message("assistant", text.strip()) for text in as_texts(record.get(*NEGATIVES)))
    return negatives * (count // len(negatives))


def caption_text(value: object) -> str:
    if isinstance(value, Mapping):
        value = value.get("raw") or Record(value).need("caption")
    return as_text(value, "caption").strip()

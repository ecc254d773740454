"""Read every sample, and list what is wrong with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from torch.utils.data import Dataset

from lit_mm.errors import BadSample, EmptyAnswer, LitMMError, MissingMedia, OutsideImage, SameAnswers, TooLong
from lit_mm.fewshot.copies import NearCopies, find_near_copies
from lit_mm.fewshot.pools import Pool
from lit_mm.fewshot.twins import find_twins
from lit_mm.pipeline.datasets import Datasets
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.samples import Sample
from lit_mm.sources.diagnostics.stray_boxes import OUTSIDE
from lit_mm.sources.formats.shapes import NO_AREA
from lit_mm.sources.headers import measure, read_header
from lit_mm.sources.opening import doubts
from lit_mm.vision.decoding import decode

CHUNK = 64
_SLACK = 1.0
"""Pixels by which a box may cross the image's edge, as tools round differently."""
_KINDS = {TooLong: "too long", EmptyAnswer: "empty answer", MissingMedia: "missing image", SameAnswers: "same answers"}


class Finding(NamedTuple):
    kind: str
    where: str
    detail: str


def _image_faults(sample: Sample) -> Iterator[tuple[str, str]]:
    for image in dict.fromkeys((*sample.images, *sample.parallels)):
        try:
            header = read_header(image)
            decode(type(image)(image.path, image.name, span=image.span), 1 / 8)
        except BadSample as error:
            yield "missing image" if isinstance(error, MissingMedia) else "broken image", str(error)
            continue
        if image.width is not None and image.size not in (header.stored, header.upright):
            yield (
                "wrong size",
                f"the annotation says {image.width}×{image.height}, and {image} is "
                f"{header.upright[0]}×{header.upright[1]}.",
            )


def _box_faults(sample: Sample) -> Iterator[tuple[str, str]]:
    width, height = sample.image.size if sample.images else (0, 0)
    for name, box in (
        *((item.category, item.box) for item in sample.objects),
        *((word.text, word.box) for word in sample.words),
    ):
        if box and min(box[0], box[1], width - box[2], height - box[3]) < -_SLACK:
            yield "box outside the image", f"{name} at {[round(value, 1) for value in box]} in {width}×{height}."


def _faults(entry: OpenEntry, number: int) -> Iterator[tuple[str, str]]:
    sample = entry.dataset.index[int(entry.dataset.rows[number])]
    faults = list(_image_faults(sample))
    texts = (
        *sample.captions,
        *(a.text for a in sample.answers),
        *(t.text for t in sample.turns if t.role == "assistant" and not t.calls),
    )
    if entry.dataset.stage != "predict" and not all(text.strip() for text in texts):
        faults.append(("empty answer", "a caption or an answer is empty."))
    yield from faults
    if faults:
        return
    try:
        yield from _box_faults(measure(sample))
        yield from entry.producer.faults(entry.producer.plan(entry.dataset.visit(number)))
    except OutsideImage:
        pass  # Its boxes have been listed above.
    except BadSample as error:
        yield _KINDS.get(type(error), "bad sample"), str(error)


@dataclass(frozen=True)
class Chunks(Dataset[tuple[int, list[Finding]] | LitMMError]):
    """The findings of an entry's samples, `CHUNK` at a time, for DataLoader workers."""

    chunks: Sequence[tuple[OpenEntry, range]]

    @classmethod
    def of(cls, entries: Sequence[OpenEntry]) -> "Chunks":
        numbers = [(entry, range(len(entry.dataset))) for entry in entries]
        return cls([(entry, of[start : start + CHUNK]) for entry, of in numbers for start in of[::CHUNK]])

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, number: int) -> tuple[int, list[Finding]] | LitMMError:
        entry, numbers = self.chunks[number]
        stage, key = entry.dataset.stage, entry.dataset.key
        try:
            return len(numbers), [
                Finding(kind, f"{stage}.{key(n)}", detail) for n in numbers for kind, detail in _faults(entry, n)
            ]
        except LitMMError as error:
            return error


def source_findings(datasets: Datasets) -> Iterator[Finding]:
    """What the readers met."""
    by_index = {dataset.index.path: dataset for named in reversed(datasets.values()) for dataset in named.values()}
    for dataset in by_index.values():
        summary = dataset.index.summary
        yield from (Finding("unreadable record", dataset.label, problem) for problem in summary.problems)
        for _, message in doubts(summary, dataset.config.says_what_it_is):
            yield Finding("doubtful label", dataset.label, message)
        for note, places in summary.left_out.items():
            if note == OUTSIDE:
                continue  # The look at each sample finds those too.
            kind, detail = ("box of no area", "it is left out.") if note == NO_AREA else ("left out", f"{note}.")
            unplaced = [dataset.label] * (summary.notes[note] - len(places))
            yield from (Finding(kind, place, detail) for place in (*places, *unplaced))


def _pools(datasets: Datasets, *stages: str) -> list[Pool]:
    return [Pool(d.label, d.index, d.rows) for stage in stages for d in datasets[stage].values()]


def overlaps(datasets: Datasets, near_copies: bool) -> tuple[list[Finding], NearCopies]:
    """Images whose bytes are in both training and evaluation, and those that only look the same."""
    training, testing = _pools(datasets, "train"), _pools(datasets, "val", "test")
    findings, twins = [], set()
    for train, other in product(training, testing):
        for ours, theirs in find_twins([train], [other]):
            twins.add(ours)
            detail = str(ours) + f" = {theirs}" * (ours != theirs)
            findings.append(Finding("train/test overlap", f"{train.name} and {other.name}", detail))
    return findings, find_near_copies(training, testing, twins) if near_copies else NearCopies([], 0, 0)

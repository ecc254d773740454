"""`lit-mm check`: read every sample of a run's entries, and list what is wrong with it."""

import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress
from torch.utils.data import Dataset

from lit_mm.errors import (
    BadSample,
    EmptyAnswer,
    LitMMError,
    MissingMedia,
    NothingToLearn,
    OutsideImage,
    SameAnswers,
    TooLong,
)
from lit_mm.fewshot.copies import ADVICE, NearCopies, find_near_copies, find_twins
from lit_mm.fewshot.pools import Pool
from lit_mm.models.recipes import recipe_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.datasets import Datasets, fitting_tasks
from lit_mm.pipeline.loaders import Workers
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.runtime.console import show, show_table
from lit_mm.runtime.outputs import Output, starts_like
from lit_mm.samples import Sample
from lit_mm.sources import hub
from lit_mm.sources.diagnostics.doubts import OUTSIDE
from lit_mm.sources.formats.shapes import NO_AREA
from lit_mm.sources.headers import measure, pages_of, read_header
from lit_mm.sources.opening import detect, doubts, remarks, unused_fields
from lit_mm.sources.source import Source
from lit_mm.sources.splits import ALL
from lit_mm.training.config.resolving import resolve_all_stages
from lit_mm.training.config.settings import Request
from lit_mm.training.run.preparing import data_arguments
from lit_mm.vision.decoding import decode

CHUNK = 64
_IS_REPORT = starts_like(rb'\{\s*"version": \d+,\s*"samples": \d+,\s*"faults": ')
_EXAMPLES = 5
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
            for page in pages_of(image):
                decode(page, 1 / 8)
        except BadSample as error:
            yield "missing image" if isinstance(error, MissingMedia) else "broken image", str(error)
            continue
        if image.width is not None and not header.is_pdf and image.size not in (header.stored, header.upright):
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
    rows = entry.dataset.rows
    sample = entry.dataset.index[int(rows[number])]
    is_new = not (entry.dataset.config.slices and number and rows[number] == rows[number - 1])
    faults = list(_image_faults(sample)) if is_new else []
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
        yield from _box_faults(measure(sample)) if is_new else ()
        yield from entry.producer.faults(entry.producer.plan(entry.dataset.visit(number)))
    except (OutsideImage, NothingToLearn):
        pass  # The boxes of the first have been listed above, and the second is no fault.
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
    """The records that the readers could not read, doubted or left out."""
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
    settled = {d.label for named in datasets.values() for d in named.values() if d.config.overlap}
    findings, twins = [], set()
    for train, other in product(training, testing):
        for ours, theirs in find_twins([train], [other]):
            twins.add(ours)
            detail = str(ours) + f" = {theirs}" * (ours != theirs)
            if settled.isdisjoint((train.name, other.name)):
                findings.append(Finding("train/test overlap", f"{train.name} and {other.name}", detail))
    return findings, find_near_copies(training, testing, twins) if near_copies else NearCopies([], 0, 0)


def _findings(pipeline: Pipeline, near_copies: bool) -> tuple[int, list[Finding], NearCopies]:
    entries = [entry for named in pipeline.entries.values() for entry in named.values()]
    findings, total = list(source_findings(pipeline.datasets)), sum(len(entry.dataset) for entry in entries)
    workers = Workers(
        min(os.cpu_count() or 1, 32) if total > 256 else 0, start_method=pipeline.options.multiprocessing_context
    )
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Checking", total=total)
        for count, found in workers.run(Chunks.of(entries)):
            findings += found
            progress.advance(task, count)
        progress.add_task("Comparing training with evaluation", total=None)
        shared, copies = overlaps(pipeline.datasets, near_copies)
    return total, findings + shared, copies


def _unused(pipeline: Pipeline) -> dict[str, dict[str, dict[str, int]]]:
    """By entry: the fields and the files that no reader used, with their counts. They are no faults."""
    return {
        dataset.label: {
            "fields": unused_fields(dataset.index.summary, dataset.config.fields_read),
            "files": dataset.index.summary.unused_files,
        }
        for named in pipeline.datasets.values()
        for dataset in named.values()
    }


def _show_copies(copies: NearCopies) -> list[dict[str, str]]:
    """Print the near copies, and return them. They are no faults, as generated images can look alike by chance."""
    pairs = [
        {"where": f"{ours.pool.name} and {theirs.pool.name}", "train": str(ours), "evaluation": str(theirs)}
        for ours, theirs in copies.pairs
    ]
    if pairs:
        title = f"Near copies, which look the same but for encoding, size, flips and turns: {len(pairs):,}."
        examples = (f"  {pair['where']}: {pair['train']} ~ {pair['evaluation']}" for pair in pairs[:_EXAMPLES])
        show("\n".join([title, *examples, f"{ADVICE} `--json FILE` lists all."]))
    return pairs


def place_paths_alone(request: Request, words: Sequence[str]) -> list[str]:
    """Name the entries that are only a path `data`, `data1`, ..., and move folders of bare images to `predict`.

    Returns the entries' labels, such as `train.data`.
    """
    data = request.settings.data
    entries = data["train"] if isinstance(data["train"], dict) else {}
    alone = [name for name, entry in entries.items() if any(entry == {"path": word} for word in words)]
    moved = [entries.pop(name) for name in alone]
    names = (f"data{number or ''}" for number in itertools.count())
    labels = []
    for entry in moved:
        source = Source(hub.locate(entry["path"], split=ALL).path)
        stage = "predict" if detect(source) == "imagefolder" else "train"  # Bare images need no answers.
        name = next(name for name in names if name not in data[stage])
        data[stage][name] = entry
        labels.append(f"{stage}.{name}")
    return labels


def check(
    request: Request, json_file: Path | None = None, near_copies: bool = True, placed: Collection[str] = ()
) -> list[Finding]:
    """Print the faults of all entries, and return them.

    `placed` are the entries whose stage the user did not choose. They get a warning if they have no labels to train on.
    """
    output = json_file and Output(json_file, "lit-mm check", _IS_REPORT, "Give another file with --json.")
    settings = resolve_all_stages(request)
    arguments = Arguments.parse(data_arguments(settings, recipe_of(settings.model)[0]))
    pipeline = Pipeline.from_arguments(arguments, strict=False)
    total, findings, copies = _findings(pipeline, near_copies)
    unused = _unused(pipeline)
    rows = [
        [label, kind.removesuffix("s"), name, f"{count:,}"]
        for label, kinds in unused.items()
        for kind, counts in kinds.items()
        for name, count in counts.items()
    ]
    if rows:
        show_table("Not used. List them under `ignore` to silence this.", ["entry", "kind", "name", "count"], rows, 3)
    datasets = [dataset for named in pipeline.datasets.values() for dataset in named.values()]
    warnings = [f"{dataset.label}: {text}" for dataset in datasets for text in remarks(dataset.index.summary)]
    warnings += [
        f"{dataset.label}: no labels were found, so a model can be run on this data, but not trained on it."
        for dataset in datasets
        if dataset.label in placed
        and not (dataset.index.summary.problems or fitting_tasks(dataset.index.summary.provides))
    ]
    warnings += filter(None, [copies.passed_over])
    if warnings:
        show("\n  ".join(["Warnings:", *warnings]))
    pairs = _show_copies(copies)
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append({"where": finding.where, "detail": finding.detail})
    if findings:
        show_table("Faults", ["kind", "count"], [[kind, f"{len(found):,}"] for kind, found in by_kind.items()])
    for kind, found in by_kind.items():
        show("\n".join([f"{kind}:", *(f"  {item['where']}: {item['detail']}" for item in found[:_EXAMPLES])]))
    show(f"Checked {total:,} samples: {len(findings):,} faults" + f", {len(pairs):,} near copies" * bool(pairs) + ".")
    if output:
        report = {"version": 1, "samples": total, "faults": by_kind, "unused": unused, "warnings": warnings}
        output.write_text(json.dumps({**report, "near_copies": pairs}, indent=1) + "\n")
    return findings

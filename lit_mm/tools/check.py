"""Check every sample of a run's entries, and report the faults."""

import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from lit_mm.fewshot.copies import ADVICE, NearCopies
from lit_mm.models.recipes import recipe_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.datasets import fitting_tasks
from lit_mm.pipeline.loaders import Workers
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show, show_table
from lit_mm.sources import hub
from lit_mm.sources.opening import detect, remarks, unused_fields
from lit_mm.sources.source import Source
from lit_mm.tools.findings import Chunks, Finding, overlaps, source_findings
from lit_mm.training.config.full_settings import with_checkpoint
from lit_mm.training.config.settings import Settings
from lit_mm.training.run.process import data_arguments

_EXAMPLES = 5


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
    """They are no faults, as generated images can look the same by chance. Returns them for the JSON file."""
    pairs = [
        {"where": f"{ours.pool.name} and {theirs.pool.name}", "train": str(ours), "evaluation": str(theirs)}
        for ours, theirs in copies.pairs
    ]
    if pairs:
        title = f"Near copies, which look the same but for encoding, size, flips and turns: {len(pairs):,}."
        examples = (f"  {pair['where']}: {pair['train']} ~ {pair['evaluation']}" for pair in pairs[:_EXAMPLES])
        show("\n".join([title, *examples, f"{ADVICE} `--json FILE` lists all."]))
    return pairs


def place_paths_alone(settings: Settings, words: Sequence[str]) -> list[str]:
    """Paths that come without any key are the entries `data`, `data1`, ..., as readers of the JSON file expect.

    Returns the entries' labels, such as `train.data`.
    """
    data = settings["data"]
    entries = data["train"] if isinstance(data["train"], dict) else {}
    alone = [name for name, entry in entries.items() if any(entry == {"path": word} for word in words)]
    moved = [entries.pop(name) for name in alone]
    names = (f"data{number or ''}" for number in itertools.count())
    labels = []
    for entry in moved:
        source = Source(hub.locate(entry["path"]).path)
        stage = "predict" if detect(source) == "imagefolder" else "train"  # Bare images need no answers.
        name = next(name for name in names if name not in data[stage])
        data[stage][name] = entry
        labels.append(f"{stage}.{name}")
    return labels


def check(
    settings: Settings, json_file: Path | None = None, near_copies: bool = True, placed: Collection[str] = ()
) -> list[Finding]:
    """`placed` are the entries whose stage the user did not choose, and may wrongly take for fit to train on."""
    settings = with_checkpoint(settings)
    arguments = Arguments.parse(data_arguments(settings, recipe_of(settings["model"])[0]))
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
        if dataset.label in placed and not fitting_tasks(dataset.index.summary.provides)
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
    if json_file:
        report = {"version": 1, "samples": total, "faults": by_kind, "unused": unused, "warnings": warnings}
        write_text(json_file, json.dumps({**report, "near_copies": pairs}, indent=1) + "\n")
    return findings

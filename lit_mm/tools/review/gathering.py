"""Gather the review of a run: its entries, curves and spikes."""

from collections.abc import Iterator

from lit_mm.errors import ConfigError, unknown
from lit_mm.tools.review.curves import curves
from lit_mm.tools.review.entries import exclude_setting, excluded_keys, review_entry
from lit_mm.tools.review.opening import OpenRun
from lit_mm.tools.review.records import Review
from lit_mm.tools.review.spikes import spikes
from lit_mm.training.run import unfinished


def review_run(run: OpenRun, label: str | None, most_generated: int) -> Review:
    """Of the entry `STAGE.NAME`, or without a `label` of all val and test entries."""
    entries, notes = [], []
    for stage, name in _chosen(run, label):
        entry, own_notes = review_entry(run.model, run.pipeline, stage, name, most_generated)
        entries.append(entry)
        notes += own_notes
    found_spikes = spikes(run.folder, run.pipeline, note=notes.append)
    trained_on = run.pipeline.datasets["train"].values()
    return Review(
        run=run.folder.name,
        checkpoint=run.checkpoint.relative_to(run.folder).as_posix(),
        step=run.step,
        entries=tuple(entries),
        curves=curves(run.folder),
        spikes=found_spikes,
        notes=(*_notes(run, label), *notes),
        exclusions={exclude_setting(dataset): excluded_keys(dataset) for dataset in trained_on},
    )


def _chosen(run: OpenRun, label: str | None) -> list[tuple[str, str]]:
    known = {f"{stage}.{name}": (stage, name) for stage, named in run.pipeline.entries.items() for name in named}
    if label is None:
        return [(stage, name) for stage, name in known.values() if stage != "train"]
    if label.startswith("predict."):
        raise ConfigError(
            f"{label}: a predict entry has no truth to review. Its answers are in the run's predictions/."
        )
    if label not in known:
        raise unknown("entry", label, known)
    return [known[label]]


def _notes(run: OpenRun, label: str | None) -> Iterator[str]:
    if (run.folder / unfinished.FILE).exists():
        yield f"The run has not ended. These are its weights at step {run.step:,}."
    if label is not None:
        return
    if not run.pipeline.names("val") and not run.pipeline.names("test"):
        yield "The run has no val or test entry, so no samples are ranked."
    if names := run.pipeline.names("train"):
        others = f" The other train entries are {', '.join(names[1:])}." if names[1:] else ""
        yield f"To look for wrong labels, review a train entry: add --entry train.{names[0]}.{others}"

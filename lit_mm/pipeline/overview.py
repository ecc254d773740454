"""The tables that set-up prints."""

from collections.abc import Mapping

from lit_mm.fewshot.audit import HEADER, audit
from lit_mm.fewshot.study import Study
from lit_mm.pipeline.datasets import Datasets
from lit_mm.runtime import components
from lit_mm.runtime.console import show, show_table


def show_entries(datasets: Datasets, shares: Mapping[str, float], samples_in_run: float, span: str) -> None:
    """`samples_in_run` is how many samples the `span` (an epoch, or the whole run) will draw."""
    rows = []
    for stage, entries in datasets.items():
        for name, dataset in entries.items():
            share = shares.get(name) if stage == "train" else None
            mixing = ["", ""] if share is None else [f"{share:.1%}", f"{share * samples_in_run / len(dataset):.3g}"]
            rows.append([dataset.label, dataset.format, components.name_of(dataset.task), f"{len(dataset):,}", *mixing])
    show_table("Data", ["entry", "format", "task", "samples", "share", f"passes per {span}"], rows, text_columns=3)


def show_audit(study: Study) -> None:
    title, rows, notes = audit(study)
    show_table(title, HEADER, rows, text_columns=2)
    show("\n".join(notes))

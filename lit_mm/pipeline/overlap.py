"""Keep what is in evaluation out of training."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from lit_mm.errors import ConfigError, located, warn
from lit_mm.fewshot.kinship import Shown, things_shown
from lit_mm.fewshot.pools import Pool
from lit_mm.pipeline.datasets import Dataset, Datasets, Fate, Overlap
from lit_mm.runtime import components
from lit_mm.runtime.console import show
from lit_mm.stream.selection import Rows, field_hashes

_MOST_UNASKED = 0.1
"""The share of a train entry that may leave it without the user's word."""


def without_overlap(datasets: Datasets, strict: bool = True) -> Datasets:
    """The entries, less the training samples that show what a val or test sample shows.

    An overlap that is too large stays, for `refuse_large_overlap`. Without `strict`, so does any that no setting drops.
    """
    train = {}
    for name, overlaps in _overlaps(datasets, {name: own.rows for name, own in datasets["train"].items()}).items():
        dataset = datasets["train"][name]
        unasked = np.setdiff1d(rows_of(overlaps, "ask"), rows_of(overlaps, "drop"))
        if strict and len(unasked) <= _MOST_UNASKED * len(_in_use(dataset)):
            overlaps = [item._replace(fate="drop") if item.fate == "ask" else item for item in overlaps]
        if len(rows_of(overlaps, "drop")) == len(dataset):  # Nothing would be left.
            overlaps = [item._replace(fate="ask") if item.fate == "drop" else item for item in overlaps]
        train[name] = _without(dataset, overlaps)
    return datasets | {"train": datasets["train"] | train}


def without_copied_shots(datasets: Datasets, shots: Mapping[str, Rows]) -> Datasets:
    """The entries, less those rows of `shots` that the bounded search of `without_overlap` has missed."""
    undecided = {name for name, dataset in datasets["train"].items() if len(rows_of(dataset.overlaps, "ask"))}
    found = _overlaps(datasets, {name: shots[name] for name in shots if name not in undecided}, at_any_cost=True)
    train = {
        name: _without(datasets["train"][name], [item._replace(fate="drop") for item in own if item.fate != "keep"])
        for name, own in found.items()
    }
    return datasets | {"train": datasets["train"] | train}


def warn_of_listed_shots(datasets: Datasets, shots: Mapping[str, Rows]) -> None:
    """Shots that a manifest or a checkpoint lists stay in training, whatever evaluation holds."""
    for name, found in _overlaps(datasets, shots).items():
        dataset = replace(datasets["train"][name], overlaps=tuple(item._replace(fate="keep") for item in found))
        warn(f"{_described(dataset, 'keep')} They are listed as shots, so the scores may flatter the model.")


def rows_of(overlaps: Iterable[Overlap], fate: Fate) -> Rows:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(item.rows for item in overlaps if item.fate == fate)]))


def _without(dataset: Dataset, overlaps: list[Overlap]) -> Dataset:
    rows = dataset.rows[~np.isin(dataset.rows, rows_of(overlaps, "drop"))]
    return replace(dataset, rows=rows, overlaps=(*dataset.overlaps, *overlaps))


def _overlaps(datasets: Datasets, rows: Mapping[str, Rows], at_any_cost: bool = False) -> dict[str, list[Overlap]]:
    """For these rows of the train entries, by name."""
    trained = [_in_use(replace(datasets["train"][name], rows=own)) for name, own in rows.items()]
    scored = [_in_use(dataset) for stage in ("val", "test") for dataset in datasets[stage].values()]
    if not trained or not scored:
        return {}
    sides = ([Pool(dataset.label, dataset.index, dataset.rows) for dataset in side] for side in (trained, scored))
    # Two datasets may number their records alike, so an id says nothing of another entry.
    fields = [field for dataset in (*trained, *scored) if (field := dataset.config.group_by) and field != "id"]
    pictures = things_shown(*sides, at_any_cost=at_any_cost)
    shown = [_with_groups(dataset, own, fields) for dataset, own in zip((*trained, *scored), pictures, strict=True)]
    found: dict[str, list[Overlap]] = {}
    for train, ours in zip(trained, shown, strict=False):
        for other, theirs in zip(scored, shown[len(trained) :], strict=True):
            shared = np.unique(ours.rows[np.isin(ours.things, theirs.things)])
            if len(shared) and not _differ_by_class(train, other):
                found.setdefault(train.name, []).append(Overlap(other.label, shared, _fate(train, other)))
    return found


def _with_groups(dataset: Dataset, shown: Shown, fields: Sequence[str]) -> Shown:
    """A value of `group_by`, such as a patient, is one more thing that a sample shows.

    An entry without a `group_by` goes by the first of the other entries' `fields` that all its samples have.
    """
    own = dataset.config.group_by
    for field in [own] if own else fields:
        with located(dataset.label), nullcontext() if own else suppress(ConfigError):
            values = field_hashes(dataset.index, dataset.rows, field)
            return Shown(np.concatenate([shown.rows, dataset.rows]), np.concatenate([shown.things, values]))
    return shown


def _classes(dataset: Dataset) -> set[str] | None:
    """The categories to which an entry of episodes keeps, if it names them."""
    named = dataset.config.options_of_task.get("categories")
    has_episodes = components.name_of(dataset.task) in ("episodes", "fewshot_classification")
    return set(map(str, named)) if has_episodes and isinstance(named, list | tuple) else None


def _in_use(dataset: Dataset) -> Dataset:
    if (classes := _classes(dataset)) is None:
        return dataset
    return replace(dataset, rows=dataset.rows[dataset.as_pool().holding(classes)[dataset.rows]])


def _differ_by_class(train: Dataset, other: Dataset) -> bool:
    """Episodes on unseen classes may crop other objects from the same images."""
    ours, theirs = _classes(train), _classes(other)
    return ours is not None and theirs is not None and ours.isdisjoint(theirs)


def _fate(train: Dataset, other: Dataset) -> Fate:
    """To ask for a `holdout` is to ask that its samples leave training."""
    settings = train.config.overlap, other.config.overlap
    return "keep" if "keep" in settings else "drop" if "drop" in settings or other.config.holdout else "ask"


def _described(dataset: Dataset, fate: Fate) -> str:
    rows = rows_of(dataset.overlaps, fate)
    others = " or ".join(dict.fromkeys(item.other for item in dataset.overlaps if item.fate == fate))
    return (
        f"{dataset.label}: {len(rows):,} samples, such as {dataset.index.key(int(rows[0]))!r}, have an image or a "
        f"prompt that is also in {others}, or a copy of one."
    )


def refuse_large_overlap(datasets: Datasets) -> None:
    """For the start of training. Until then a state may be loaded that keeps the overlap."""
    for name, dataset in datasets["train"].items():
        if len(rows_of(dataset.overlaps, "ask")):
            raise ConfigError(
                f"{_described(dataset, 'ask')} That is over a tenth of the entry. Set its key `overlap`: with "
                f"data.train.{name}.overlap=drop they leave training, and with data.train.{name}.overlap=keep they "
                "stay, as in a benchmark's published split, and the scores may flatter the model."
            )


def show_overlap(datasets: Datasets) -> None:
    """Count what left training: in one line if the user asked for that, and else in a warning for each entry."""
    asked = {own.label for named in datasets.values() for own in named.values() if own.config.overlap == "drop"}
    counts = []
    for dataset in datasets["train"].values():
        if dropped := [item for item in dataset.overlaps if item.fate == "drop"]:
            if dataset.label in asked or all(item.other in asked for item in dropped):
                counts.append(f"{len(rows_of(dropped, 'drop')):,} of {dataset.label}")
            else:
                warn(f"{_described(dataset, 'drop')} They are left out of training.")
        if len(rows_of(dataset.overlaps, "keep")):
            warn(f"{_described(dataset, 'keep')} They are kept, so the scores may flatter the model.")
    if counts:
        show(f"Samples that are left out of training, as evaluation has their like: {', '.join(counts)}.")

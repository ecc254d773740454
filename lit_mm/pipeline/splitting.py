"""Choose each entry's samples: by the dataset's own splits, then `holdout`, `limit`, `exclude` and the overlap."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lit_mm import migrations
from lit_mm.errors import ConfigError, DataError, located, warn
from lit_mm.fewshot.kinship import groups_of
from lit_mm.pipeline.datasets import Dataset, Datasets, NoLabels, open_dataset
from lit_mm.pipeline.entry import STAGES, Entry
from lit_mm.pipeline.exclusions import dataset_name, excluded_rows
from lit_mm.pipeline.overlap import without_overlap
from lit_mm.sources.splits import ALL, SeveralSplits, by_stage, split_name
from lit_mm.stream.selection import field_hashes, hold_out, limited


def open_datasets(
    configs: Mapping[str, Mapping[str, Entry]],
    open_stages: Collection[str] = (),
    *,
    strict: bool = True,
    first_groups: bool = False,
) -> Datasets:
    """Every entry with its samples, none of which depends on the run's seed.

    A train entry's other splits become entries of the `open_stages`. `exclude` and the overlap come last, so that they
    move no other sample into an entry or out of it. `first_groups` holds out what an earlier release did.
    """
    opened: Datasets = {stage: {} for stage in STAGES}
    for stage, entries in configs.items():
        for name, config in entries.items():
            with located(f"{stage}.{name}"):
                splits = _open_splits(name, stage, config, open_stages, strict)
                keys = {dataset.stage: dataset.earlier_keys for dataset in splits}
                excluded = excluded_rows(config.exclude, name, keys, dataset_name(config.path))
            for dataset, rows in zip(splits, excluded, strict=True):
                opened[dataset.stage][name] = replace(dataset, excluded=rows)
    holding = [dataset for dataset in opened["train"].values() if dataset.config.holdout]
    masks = map(_held_out_at_first, holding) if first_groups else _held_out(holding)
    for dataset, out in zip(holding, masks, strict=True):
        opened["train"][dataset.name], opened["val"][dataset.name] = _parted(dataset, out)
    chosen = {stage: {name: _narrowed(dataset) for name, dataset in named.items()} for stage, named in opened.items()}
    return without_overlap(chosen, strict)


def _open_splits(name: str, stage: str, config: Entry, open_stages: Collection[str], strict: bool) -> list[Dataset]:
    """The entry itself, and the entries that its other splits become."""
    if stage == "predict" and config.split is None and not isinstance(config.path, Mapping):
        config = replace(config, split=ALL)
    try:
        return [open_dataset(name, stage, config, strict=strict)]
    except SeveralSplits as several:
        splits, names = by_stage(several.names), several.names
        own = splits.get(stage) or (None if stage in ("train", "predict") else splits.get("val") or splits.get("test"))
        if own is None and strict:
            raise ConfigError(f"{several} None of them is named for {stage}.") from None
    dataset = replace(open_dataset(name, stage, replace(config, split=own or ALL), strict=strict), is_own_split=True)
    if stage != "train" or own is None:
        if own and stage not in splits:
            warn(f"{dataset.label} has no {stage} split, and reads its split {own}.")
        return [dataset]
    used = {"trainval", *map(split_name, splits.values())}
    if unused := [other for other in names if split_name(other) not in used]:
        warn(f"{dataset.label}: not used: the splits {', '.join(unused)}. Give each an entry with its `split`.")
    stages = [other for other in open_stages if other in splits and not (other == "val" and config.holdout)]
    others = (_other_split(dataset, other, splits[other], strict) for other in stages)
    return [dataset, *(other for other in others if other is not None)]


def _other_split(trained: Dataset, stage: str, split: str, strict: bool) -> Dataset | None:
    """None for a split without labels. Published test splits lack them in so many ways that any fault counts as one."""
    config = replace(trained.config, split=split, holdout=None, weight=None, repeat=None)
    try:
        dataset = open_dataset(trained.name, stage, config, strict=strict, task=trained.task)
        if trained.index.numbers("answer_size").any() and not dataset.index.numbers("answer_size").any():
            raise NoLabels("all its answers are empty.")
    except (ConfigError, DataError) as error:
        if stage != "test" and not isinstance(error, NoLabels):
            raise
        warn(f"the split {split} of {trained.label} is left out, as it cannot be scored: {error}")
        return None
    return replace(dataset, from_train_entry=True, is_own_split=True)


def _held_out(datasets: Sequence[Dataset]) -> list[NDArray[np.bool_]]:
    """For each entry, which of its rows are held out. A group that one of them holds out is held out of all."""
    if not datasets:
        return []
    groups, held = groups_of([dataset.as_pool() for dataset in datasets], list(map(_named_groups, datasets))), []
    for dataset, own in zip(datasets, groups, strict=True):
        with located(dataset.label):
            held.append(own.numbers[hold_out(own.hashes, dataset.config.holdout or 0)])
    return [np.isin(own.numbers, np.concatenate(held)) for own in groups]


def _held_out_at_first(dataset: Dataset) -> NDArray[np.bool_]:
    named = _named_groups(dataset)
    return hold_out(migrations.first_groups(dataset.index) if named is None else named, dataset.config.holdout or 0)


def _named_groups(dataset: Dataset) -> NDArray[np.uint64] | None:
    with located(dataset.label):
        field = dataset.config.group_by
        return None if field is None else field_hashes(dataset.index, dataset.rows, field)


def _parted(dataset: Dataset, out: NDArray[np.bool_]) -> tuple[Dataset, Dataset]:
    """The entry's train part and its val part."""
    if out.all():
        raise ConfigError(f"{dataset.label}: the other entries hold out all its samples. Lower their `holdout`.")
    unlimited = replace(dataset.config, limit=None)
    val = replace(dataset, stage="val", config=unlimited, rows=dataset.rows[out], from_train_entry=True)
    return replace(dataset, rows=dataset.rows[~out]), val


def _narrowed(dataset: Dataset) -> Dataset:
    """With its `limit` and `exclude` applied."""
    limit = dataset.config.limit
    rows = limited(dataset.index, dataset.rows, limit) if limit else dataset.rows
    kept = rows[~np.isin(rows, dataset.excluded)]
    if len(rows) and not len(kept):
        raise ConfigError(f"`exclude` leaves none of the {len(rows):,} samples of {dataset.label}.")
    return replace(dataset, rows=kept)

"""An entry's samples: its index, and the rows of it that the entry uses."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import permutations
from typing import Literal, NamedTuple

import numpy as np

from lit_mm.batches.producer import Visit
from lit_mm.errors import BadSample, ConfigError, DataError, warn
from lit_mm.fewshot.pools import Pool
from lit_mm.migrations import EarlierKeys
from lit_mm.pipeline.entry import Entry
from lit_mm.runtime import components
from lit_mm.runtime.cache import is_writable, replacing
from lit_mm.runtime.console import show_table
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import Sample
from lit_mm.sources import hub
from lit_mm.sources.formats.hf import saved_copy
from lit_mm.sources.headers import measure
from lit_mm.sources.index.table import Index
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from lit_mm.sources.splits import ALL
from lit_mm.stream.selection import Rows, field_of
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import traits_of

_PROBED_SAMPLES = 24
_WORTH_CACHING = 2000
"""From this many samples on, the rows that a task can use are kept beside the index."""
Fate = Literal["drop", "keep", "ask"]
"""What becomes of training samples that are also in evaluation. With `ask`, the user has yet to say."""


class NoLabels(ConfigError):
    """The data lacks what its task needs."""


class Overlap(NamedTuple):
    other: str
    """The label of a val or test entry."""
    rows: Rows
    """Of the train entry's index."""
    fate: Fate


@dataclass(frozen=True)
class Dataset:
    name: str
    stage: str
    config: Entry
    format: str
    task: components.Spec
    """As the user gave it, or the format's natural one."""
    index: Index
    rows: Rows
    categories: tuple[str, ...]
    """Those that questions may name."""
    adjust: Callable[[Sample], Sample] | None = None
    """Applied to each sample that is read, as few-shot phases do to hide objects."""
    novel: tuple[str, ...] = ()
    """The categories that are scored apart from the others."""
    seed: int = 0
    """The run's, in training. Evaluation is the same whatever the run's seed."""
    excluded: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of the index that the entry's `exclude` names."""
    from_train_entry: bool = False
    """Whether it is the `holdout` or another split of the train entry of its name."""
    is_own_split: bool = False
    """Whether its split was chosen for it, as the entry names none."""
    overlaps: tuple[Overlap, ...] = ()
    """Of a train entry: what it had in common with each val and test entry."""

    @property
    def label(self) -> str:
        return f"{self.stage}.{self.name}"

    @property
    def earlier_keys(self) -> EarlierKeys:
        return EarlierKeys(self.index, lambda: source_of(self.config), self.config.format or self.format)

    @property
    def fingerprint(self) -> str:
        """It changes with the samples. Checkpoints hold these very words."""
        chosen = int(self.index.numbers("key_hash")[self.rows].sum())
        return f"{len(self):,} samples with the fingerprint {stable_hash(self.index.summary.fingerprint, chosen):016x}"

    def as_pool(self) -> Pool:
        listable = np.setdiff1d(np.arange(len(self.index)), self.excluded, assume_unique=True)
        return Pool(self.name, self.index, self.rows, self.earlier_keys.today, listable)

    def __len__(self) -> int:
        return len(self.rows)

    def key(self, number: int) -> str:
        return f"{self.name}/{self.index.key(int(self.rows[number]))}"

    def __getitem__(self, number: int) -> Sample:
        sample = measure(self.index[int(self.rows[number])])
        return sample if self.adjust is None else self.adjust(sample)

    def unmeasured(self) -> Iterator[Sample]:
        """All its samples, without a look at any image."""
        samples = (self.index[row] for row in self.rows.tolist())
        return map(self.adjust, samples) if self.adjust else samples

    def visit(self, number: int, earlier_visits: int = 0) -> Visit:
        """Every draw is keyed by seed, entry, sample and visit."""
        sample = self[number]
        if self.config.prompt and not sample.question:
            sample = replace(sample, question=self.config.prompt)
        return Visit(f"{self.name}/{sample.key}", sample, stable_hash(self.seed, self.name, sample.key, earlier_visits))

    def answer_sizes(self) -> Rows:
        return self.index.numbers("answer_size")[self.rows]

    def probes(self, first_too: bool = False) -> Iterator[Visit]:
        """The few samples that can hold the longest answer, and if asked the first few."""
        longest = np.argsort(-self.answer_sizes(), kind="stable")[:_PROBED_SAMPLES].tolist()
        return self.good_visits({*longest, *range(min(len(self), _PROBED_SAMPLES) if first_too else 0)})

    def good_visits(self, numbers: Iterable[int]) -> Iterator[Visit]:
        for number in numbers:
            with suppress(BadSample):
                yield self.visit(number)


@dataclass(frozen=True)
class BundledDataset:
    """An entry's bundles, which the loaders visit as they do the samples of a `Dataset`."""

    dataset: Dataset
    keys: Sequence[str]

    def __len__(self) -> int:
        return len(self.keys)

    def key(self, number: int) -> str:
        return f"{self.dataset.name}/{self.keys[number]}"

    def visit(self, number: int, earlier_visits: int = 0) -> Visit:
        seed = stable_hash(self.dataset.seed, self.dataset.name, self.keys[number], earlier_visits)
        return Visit(self.key(number), Sample(self.keys[number]), seed)


Datasets = dict[str, dict[str, Dataset]]
"""By stage, then by name."""


def needs_of(task: components.Spec | None) -> tuple[str, ...]:
    return () if task is None else tuple(traits_of(components.factory_of(task, TASKS, "task")).needs)


def source_of(config: Entry) -> Source:
    images = None if config.images is None else os.fspath(config.images)
    if isinstance(config.path, str | os.PathLike):
        path, images, split = hub.locate(os.fspath(config.path), images, config.split, config.config)
    else:
        path, split = saved_copy(config.path, None if config.split == ALL else config.split), None
    reading = config.columns, config.ignore, config.box_format, config.encoding, config.unlabelled, config.where
    return Source(path, images, split, *reading)


def fitting_tasks(provides: Collection[str]) -> list[str]:
    """The tasks that can be trained on data with these parts. None fits data without labels."""
    return [task for task in TASKS if set(needs_of(task)) & set(provides)]


def open_dataset(
    name: str, stage: str, config: Entry, *, strict: bool = True, task: components.Spec | None = None
) -> Dataset:
    """Raises `SeveralSplits` if the entry has to name one. `task` serves in place of the format's natural one.

    Without `strict`, records that cannot be read are left for the caller to find in the index's summary.
    """
    every_image = stage == "predict" and config.unlabelled == "empty" and not config.where
    if stage == "predict":
        config = replace(config, unlabelled=config.unlabelled or "empty")
    source = source_of(config)
    source.wants_every_image = every_image and source.is_folder and source.split is None
    format, reader, index = open_source(
        source, config.format, needs_of(config.task), stage == "predict", one_split=config.split is None
    )
    summary = index.summary
    if strict:
        vouch_for(source, index, f"{stage}.{name}", chosen=config.says_what_it_is, used=config.fields_read)
    if summary.missing_images and not summary.found_images:
        raise DataError(
            f"no image was found, such as {summary.first_missing!r}. Set `images` to the folder that holds it."
        )
    natural = [reader.task] if isinstance(reader.task, str) else reader.task
    natural = ["preference"] if source.wants_pairs else natural
    served = (name for name in natural if set(needs_of(name)[:1]) & set(summary.provides))
    task = config.task or task or next(served, natural[0])
    if not config.task and stage == "predict" and config.prompt and "turns" not in summary.provides:
        task = "vqa"  # The prompt is the question.
    needs = needs_of(task)
    if stage != "predict" and needs and not summary.problems and not set(needs) & set(summary.provides):
        fitting = fitting_tasks(summary.provides)
        fix = "If its fields are to be extracted, set `task: extract`. Without answers it can be a predict entry."
        fix = f"Set `task` to one of: {', '.join(fitting)}." if fitting else fix
        raise NoLabels(
            f"the task {components.name_of(task)!r} needs {' or '.join(needs)}, and this {format} data has none. {fix}"
        )
    if "objects" in summary.provides and not any(summary.categories) and task == "detection":
        if config.task:
            raise ConfigError(f"the objects of this {format} data have no categories. Set `task` to rec, reg or chat.")
        task = "rec"
    for reported in config.reported_fields if len(index) else ():
        field_of(index[0].fields, reported, index.key(0))
    return Dataset(
        name, stage, config, format, task, index, np.arange(len(index)), tuple(sorted(filter(None, summary.categories)))
    )


def usable_part(dataset: Dataset, task: object, usable: Callable[[Sample], bool] | None) -> Dataset:
    """Leave out the samples that the task can do nothing with, such as images in which `rec` has no object to name."""
    if usable is None:
        return dataset
    # Only our own tasks are known to show in their repr all that `usable` depends on.
    cached = len(dataset) >= _WORTH_CACHING and type(task) in TASKS.values()
    digest = blake2b(f"{dataset.index.path} {task} {dataset.adjust}".encode() + dataset.rows.tobytes(), digest_size=16)
    path = dataset.index.path.with_suffix(f".{digest.hexdigest()}.npy")
    try:
        rows = np.load(path)
    except (OSError, ValueError, EOFError):
        rows = dataset.rows[list(map(usable, dataset.unmeasured()))]
        if cached and is_writable(path.parent):
            with replacing(path) as draft, open(draft, "wb") as file:
                np.save(file, rows)
    if not len(rows):
        raise DataError(f"none of its {len(dataset):,} samples suits the task {type(task).__name__.lower()}.")
    return replace(dataset, rows=rows)


def show_entries(datasets: Datasets, shares: Mapping[str, float], samples_in_run: float, span: str) -> None:
    """Print the table of entries. The `span` (an epoch, or the whole run) will draw `samples_in_run` samples."""
    rows = []
    for stage, entries in datasets.items():
        for name, dataset in entries.items():
            mixing = ["", ""]
            if stage == "train" and name in shares:
                passes = shares[name] * samples_in_run / len(dataset)
                mixing = [f"{shares[name]:.1%}", f"{passes:.3g}" if passes < 100 else f"{passes:,.0f}"]
            rows.append([dataset.label, dataset.format, components.name_of(dataset.task), f"{len(dataset):,}", *mixing])
    show_table("Data", ["entry", "format", "task", "samples", "share", f"passes per {span}"], rows, text_columns=3)


def warn_of_half_exclusions(datasets: Datasets) -> None:
    """Entries often give one file to several tasks, and a wrong label is wrong in all of them."""
    for first, second in permutations(datasets["train"].values(), 2):
        if first.index.path == second.index.path and (count := np.isin(first.excluded, second.rows).sum()):
            warn(f"{second.label} still trains on {count:,} samples that {first.label} excludes. Give both the list.")

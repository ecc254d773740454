"""What the loaders ask of every kind of batch. They know no kind by name."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_mm.batches.cards import Card
from lit_mm.errors import ConfigError, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.fewshot.pasting import Pasting
from lit_mm.fewshot.pools import Pool
from lit_mm.results import Skipped
from lit_mm.runtime.seeding import generator
from lit_mm.samples import Sample
from lit_mm.sources.parsing.records import Record
from lit_mm.stream.lanes import Cost
from lit_mm.tasks.traits import Traits
from lit_mm.vision.augmentation import Augmentation


@dataclass(frozen=True, slots=True)
class Visit:
    """One use of one sample."""

    key: str
    """`entry/sample key`."""
    sample: Sample
    seed: int
    """Of every draw that is made for this visit. It is the same on any worker and rank, and after a resume."""


@dataclass(frozen=True)
class Bundles:
    """What the loaders visit in place of an entry's samples, where a producer puts several together, as episodes."""

    keys: Sequence[str]
    """A visit to a bundle has a `Sample` with its key and nothing else."""
    rows: NDArray[np.int64]
    """Of the index: the samples that a bundle can hold. The entry leaves out all others."""
    samples: int
    """In each."""
    description: str
    """What decides them, in words that a resume compares."""


@dataclass(frozen=True)
class EntrySetup:
    """What a producer is built from: an entry's task, and the options that hold for the entry."""

    task: Any
    task_name: str
    traits: Traits
    stage: str
    augmentation: Augmentation
    """Drawn anew at each visit. Outside training it is `framing`."""
    framing: Augmentation
    """What places the image when there is no augmentation."""
    provides: Sequence[str]
    """The fields of `Sample` that the data fills."""
    pool: Pool
    """The entry's samples, for a producer that draws on others than the visited one."""
    adjust: Callable[[Sample], Sample] | None
    """What a few-shot phase does to each sample of the `pool`."""
    categories: Sequence[str]
    """Those that the entry may show."""
    novel: Sequence[str]
    """The categories that are scored apart from the others."""
    report_by: Sequence[str]
    template: str | None
    max_length: int
    truncate: bool
    max_tiles: int | None
    image_tokens: int | None
    video: str | None
    exact_pixels: bool
    pad_to: int | str
    packing: bool
    """Whether a row holds several samples. It never does outside training."""
    resize_on_device: bool = False
    pasting: Pasting | None = None

    def with_pasted(self, visit: Visit) -> Visit:
        if self.pasting is None:
            return visit
        return replace(visit, sample=self.pasting(visit.sample, generator(visit.seed, "paste")))

    def groups_of(self, sample: Sample) -> tuple[str, ...]:
        """The sample's value of the `report_by` field, or `FIELD=VALUE` for each of several."""
        record, names = Record(sample.fields), self.report_by
        return tuple(f"{name}=" * (len(names) > 1) + str(record.get(name)).strip() for name in names)


class AnyBatch:
    """What batches of all kinds have. They are plain classes: precision plugins refuse or recast dataclasses."""

    keys: list[list[str]]
    """A list per row, with the key of each sample in it."""
    skipped: Sequence[Skipped] = ()
    """The bad samples met while making this batch."""
    truncated: Sequence[str] = ()
    """The keys of the samples that were shortened to fit."""
    weight: int = 1
    """1, or 0 for a filler, which keeps ranks in step in evaluation. A filler has no keys or targets: log its loss
    with `batch_size=0`."""
    numbers: Sequence[int] = ()
    """In evaluation, each sample's place in its entry: those of `keys`, and then those of `skipped`."""

    def loss_terms(self) -> int:
        """How many terms the mean loss of this batch is over. By default one per sample."""
        return sum(map(len, self.keys))

    def __iter__(self) -> Iterator[Tensor]:
        """Its first tensor. Lightning's `self.log` iterates a batch to learn its size."""
        held = next((value for value in vars(self).values() if isinstance(value, Tensor | AnyBatch)), ())
        yield from [held] if isinstance(held, Tensor) else held

    def to(self, device: torch.device | str, non_blocking: bool | None = None) -> Self:
        """The batch on that device. By default a copy to a CUDA device does not block, which Lightning asks only of
        bare tensors."""
        if non_blocking is None:
            non_blocking = torch.device(device).type == "cuda"
        return self._with_tensors(lambda held: held.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._with_tensors(lambda held: held.pin_memory())

    def _with_tensors(self, change: Callable[["Tensor | AnyBatch"], object]) -> Self:
        """A copy in which each tensor has been changed, and each batch that this one holds."""

        def changed(value: object) -> object:
            if isinstance(value, (Tensor, AnyBatch)):
                return change(value)
            if isinstance(value, dict):
                return {name: changed(item) for name, item in value.items()}
            return [changed(item) for item in value] if isinstance(value, list) else value

        moved = copy.copy(self)
        vars(moved).update({name: changed(value) for name, value in vars(self).items()})
        return moved


class ImageBatch(AnyBatch):
    pixels: Tensor

    @property
    def images(self) -> Tensor:
        """float32 (B, 3, H, W), from 0 to 1. They are made on the batch's device."""
        return self.pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


PlanT = TypeVar("PlanT")
RenderedT = TypeVar("RenderedT")
BatchT = TypeVar("BatchT", bound=AnyBatch)


class Producer(ABC, Generic[PlanT, RenderedT, BatchT]):
    """Makes the batches of one entry: `plan` each sample, `render` those that a batch gets, and `collate` them.

    What a plan and a rendered sample are is the producer's own matter, so a sample may become several sequences.
    `plan` and `render` raise `BadSample` for a sample that cannot be used. A producer is pickled for workers.
    """

    has_tokens: ClassVar[bool] = False
    """Whether `cost` counts tokens, so that rows can be packed or grouped by length."""
    refused_keys: ClassVar[Sequence[str]] = ()
    """The keys of an entry that would have no effect on this kind of batch."""
    resizes_on_device: ClassVar[bool] = False
    """Whether it follows the option `resize_on_device`."""
    bundles: Bundles | None = None

    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        """Calling `chat_format` loads the model's processor, which a kind without tokens does not need."""
        self.setup = setup
        if setup.resize_on_device:
            self._check_device_resize(chat_format)

    def _check_device_resize(self, chat_format: Callable[[], ChatFormat]) -> None:
        fix = "Set resize_on_device=false."
        if not self.resizes_on_device:
            raise ConfigError(f"{self.setup.traits.batch_kind} batches cannot be resized on the device. {fix}")
        if reason := chat_format().family.cannot_resize_on_device:
            raise ConfigError(f"this model's tiles cannot be resized on the device: {reason}. {fix}")
        if self.setup.augmentation.photometric:
            warn(
                f"{self.setup.stage}.{self.setup.pool.name}: resize_on_device has no effect on this entry, as its "
                "`augment` changes colours, which a worker does after the resize. Give it geometric steps only."
            )

    @abstractmethod
    def plan(self, visit: Visit) -> PlanT:
        """Make every draw, and read no pixel: packing and resuming plan samples that they do not render."""

    def cost(self, plan: PlanT) -> Cost:
        """How much of a row the sample takes."""
        return Cost(1, 1)

    def pixels(self, plan: PlanT) -> int:
        """How many the sample's tiles will have. It helps to size evaluation batches to a GPU."""
        return 0

    @abstractmethod
    def render(self, plan: PlanT) -> RenderedT:
        """Read the pixels."""

    @abstractmethod
    def filler(self) -> RenderedT:
        """A sample without a key, for a rank that has none left in evaluation."""

    @abstractmethod
    def collate(self, rows: Sequence[Sequence[RenderedT]], skipped: Sequence[Skipped], ranks: int) -> BatchT:
        """In training, the first entry's producer collates the samples of all entries."""

    def check(self, probes: Iterable[Visit]) -> None:
        """Raise `ConfigError` at set-up for settings that cannot work. `probes` hold the longest answers."""

    def check_mix(self, first: Self) -> None:
        """Raise `ConfigError` if this train entry cannot share batches with `first`, an earlier one."""

    def longest_answer(self, probes: Iterable[Visit]) -> int:
        """In tokens."""
        raise ConfigError(f"{self.setup.traits.batch_kind} batches have no text to generate.")

    def faults(self, plan: PlanT) -> Iterator[tuple[str, str]]:
        """For `lit-mm check`: the kind and the detail of what is wrong with a sample that can still be used."""
        return iter(())

    def describe(self, batch: BatchT) -> str | None:
        """What to print of a run's first batch."""
        return None

    def cards(self, batch: BatchT) -> Iterator[Card]:
        """For `lit-mm preview`: each sample as a person can look at it."""
        return (Card(key, self.setup.task_name) for row in batch.keys for key in row)

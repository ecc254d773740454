"""What a worker does: it makes whole batches, of the training stream or of one evaluation entry.

Our errors are handed over as items, so that they arrive without a worker's traceback.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lit_mm.batches.producer import AnyBatch
from lit_mm.errors import BadSample, DataError, LitMMError, NothingToLearn
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Skipped
from lit_mm.runtime.seeding import scramble, stable_hash
from lit_mm.stream.lanes import (
    ByLength,
    Cost,
    Costs,
    Cursor,
    InOrder,
    Lanes,
    Planned,
    RowMaker,
    Topology,
    plan_batches,
)
from lit_mm.stream.mix import Mix, quotas
from lit_mm.stream.packing import Packer

_MOST_ATTEMPTS = 64
_PROBED_SAMPLES = 256
_ANY_NUMBER_OF_TILES = 1 << 20
_BATCHES_PER_WINDOW = 4
_COST_SLOTS = 1 << 16


class PlannedSample(NamedTuple):
    """What stands at a position of the training stream."""

    entry: OpenEntry
    key: str
    plan: object
    cost: Cost
    attempt: int
    """0 for the position's own sample, and above for a substitute."""
    skipped: tuple[Skipped, ...]


@dataclass(frozen=True)
class TrainingStream:
    """The mix of the train entries. A bad sample gives way to a seeded one of its entry, so no other position moves."""

    entries: Sequence[OpenEntry]
    mix: Mix
    samples_per_epoch: int
    options: Options

    @classmethod
    def of(cls, entries: Mapping[str, OpenEntry], options: Options) -> "TrainingStream":
        sizes = tuple(len(entry.visited) for entry in entries.values())
        configs = [entry.dataset.config for entry in entries.values()]
        weights = [config.weight for config in configs if config.weight] or None
        shares, samples = quotas(sizes, weights, [config.repeat or 1 for config in configs], options.temperature)
        groups = {name: entry.groups for name, entry in entries.items() if entry.groups}
        return cls(list(entries.values()), Mix(tuple(entries), sizes, shares, options.seed, groups), samples, options)

    @cached_property
    def room(self) -> Cost:
        """Of a row."""
        return Cost(self.options.row_length, self.options.max_row_tiles or _ANY_NUMBER_OF_TILES)

    def row_maker(self, lanes: Lanes, costs: Costs, steps_per_epoch: int) -> RowMaker:
        if self.options.packing:
            return Packer(lanes, costs, *self.room)
        if self.options.group_by_length and self.entries[0].producer.has_tokens and lanes.count > 1:
            return ByLength(lanes, costs, steps_per_epoch)
        return InOrder(lanes)

    @cached_property
    def samples_per_row(self) -> float:
        """With packing, measured by packing the start of the stream."""
        if not self.options.packing:
            return 1.0
        packer = Packer(Lanes(1, 0), partial(_costs, self.plan), *self.room)
        samples, rows, cursor = 0, 0, Cursor()
        while samples < _PROBED_SAMPLES:
            row, cursor = packer.row(0, cursor)
            samples, rows = samples + len(row), rows + 1
        return samples / rows

    def steps_per_epoch(self, topology: Topology) -> int:
        samples_per_step = topology.global_batch * self.samples_per_row
        one_pass = math.ceil(self.samples_per_epoch / samples_per_step)
        return self.options.steps_per_epoch or max(one_pass, self.options.min_steps_per_epoch)

    def plan(self, position: int, first_attempt: int = 0, skipped: tuple[Skipped, ...] = ()) -> PlannedSample:
        draw = self.mix[position]
        entry, number, visit = self.entries[draw.entry], draw.sample, draw.visit
        tried = list(skipped)
        for attempt in range(first_attempt, _MOST_ATTEMPTS):
            if attempt:
                word = stable_hash(self.mix.seed, "substitute", position, attempt)
                number, visit = word % len(entry.visited), -word
            key = entry.visited.key(number)
            try:
                plan = entry.producer.plan(entry.visited.visit(number, visit))
                return PlannedSample(entry, key, plan, entry.producer.cost(plan), attempt, skipped)
            except BadSample as error:
                tried.append(Skipped(key, str(error)))
                skipped = skipped if isinstance(error, NothingToLearn) else (*skipped, tried[-1])
        first = tried[0]
        raise DataError(f"train.{first.key}: {first.cause} The next {_MOST_ATTEMPTS} samples tried were bad too.")

    def render_row(
        self, positions: Sequence[int], planned: Sequence[PlannedSample]
    ) -> tuple[list[object], list[Skipped]]:
        """A substitute for an image that fails to decode must fit in its place, unless the row would be empty."""
        free_tokens = self.room.tokens - sum(sample.cost.tokens for sample in planned)
        free_tiles = self.room.tiles - sum(sample.cost.tiles for sample in planned)
        rendered: list[object] = []
        skipped: list[Skipped] = []
        for position, first_choice in zip(positions, planned, strict=True):
            sample, last_chance = first_choice, not rendered and position == positions[-1]
            free_tokens, free_tiles = free_tokens + sample.cost.tokens, free_tiles + sample.cost.tiles
            while (
                sample is first_choice
                or last_chance
                or (sample.cost.tokens <= free_tokens and sample.cost.tiles <= free_tiles)
            ):
                try:
                    rendered.append(sample.entry.producer.render(sample.plan))
                except BadSample as error:
                    sample = self.plan(position, sample.attempt + 1, (*sample.skipped, Skipped(sample.key, str(error))))
                else:
                    free_tokens, free_tiles = free_tokens - sample.cost.tokens, free_tiles - sample.cost.tiles
                    break
            skipped += sample.skipped
        return rendered, skipped


def _costs(plan: Callable[[int], PlannedSample], positions: Sequence[int]) -> list[Cost]:
    return [plan(position).cost for position in positions]


class SharedCosts:
    """The costs of upcoming samples, worked out once for all the workers of a rank, in shared memory.

    It needs no lock: a cost is a pure function of its position, so a race only repeats work, and each slot carries a
    check of its position and value, so a torn write reads as a miss.
    """

    def __init__(self) -> None:
        self._table = torch.zeros(_COST_SLOTS, 2, dtype=torch.int64).share_memory_()

    def lookup(self, measure: Callable[[int], Cost], positions: Sequence[int]) -> list[Cost]:
        table, worker = self._table.numpy().view(np.uint64), get_worker_info()
        # Workers that ask at the same moment each start elsewhere, and find the rest done by the others.
        start = worker.id * len(positions) // worker.num_workers if worker else 0
        costs = {}
        for position in (*positions[start:], *positions[:start]):
            slot = scramble(position) % _COST_SLOTS
            check, value = table[slot].tolist()
            if check != (position + 1) ^ scramble(value):
                cost = measure(position)
                value = cost.tokens << 24 | cost.tiles
                table[slot] = np.array([(position + 1) ^ scramble(value), value], np.uint64)
            costs[position] = Cost(value >> 24, value & (1 << 24) - 1)
        return [costs[position] for position in positions]


class TrainingBatch(NamedTuple):
    batch: AnyBatch
    cursors: Mapping[int, Cursor]
    """Of the batch's lanes, once it is consumed."""


@dataclass(frozen=True)
class TrainingBatches(IterableDataset[TrainingBatch | LitMMError]):
    """A rank's batches from `start` on, without end. Workers take turns, and the DataLoader keeps their order."""

    stream: TrainingStream
    topology: Topology
    steps_per_epoch: int
    start: int
    cursors: Mapping[int, Cursor]
    shared_costs: SharedCosts | None = None

    def rows(self, plan: Callable[[int], PlannedSample]) -> Iterator[Planned]:
        """The positions in each of this worker's batches."""
        costs: Costs = partial(_costs, plan)
        if self.shared_costs is not None:
            costs = partial(self.shared_costs.lookup, lambda position: plan(position).cost)
        lanes = Lanes(self.topology.global_batch, self.stream.mix.seed)
        maker = self.stream.row_maker(lanes, costs, self.steps_per_epoch)
        cursors = self.cursors if self.stream.options.packing else None
        worker = get_worker_info()
        every, offset = (worker.num_workers, worker.id) if worker else (1, 0)
        return plan_batches(maker, self.topology, self.start, cursors, every, offset)

    def __iter__(self) -> Iterator[TrainingBatch | LitMMError]:
        stream, topology = self.stream, self.topology
        # A packed sample is planned for its cost, and rendered several steps later. Its plan should last until then.
        plans_per_row = 128 if stream.options.packing else 32
        plan = lru_cache(maxsize=plans_per_row * topology.batch_size * topology.accumulation)(stream.plan)
        try:
            for planned in self.rows(plan):
                made = [stream.render_row(positions, list(map(plan, positions))) for positions in planned.rows]
                rows, skipped = [row for row, _ in made], [item for _, bad in made for item in bad]
                yield TrainingBatch(stream.entries[0].producer.collate(rows, skipped, topology.ranks), planned.cursors)
        except LitMMError as error:
            yield error


class Batching(NamedTuple):
    """What a module that takes an evaluation entry's samples in any order asks of its batches."""

    rows: int
    row_bytes: int = 0
    """Of the pixels of a large sample, or 0 if unknown. It limits how many batches the workers make ahead."""
    may_sort: bool = True
    done: NDArray[np.bool_] | None = None
    """Of each sample: whether to leave it out, as it is answered already. No other moves to another batch."""


@dataclass(frozen=True)
class EvaluationBatches(Dataset[AnyBatch | LitMMError]):
    """Batches are formed without regard to ranks and dealt out whole. Fillers make the ranks' counts equal."""

    entry: OpenEntry
    topology: Topology
    by_length: bool = False
    """Whether each window of a few batches is sorted, with its longest samples first."""
    done: NDArray[np.bool_] | None = None
    _latest_window: dict[range, list[int]] = field(default_factory=dict)

    @cached_property
    def _turns(self) -> Sequence[int]:
        """In a turn, each rank takes a batch. The last one is always taken, so that a trainer's loop runs."""
        samples_per_turn = self.topology.batch_size * self.topology.ranks
        turns = range(math.ceil(len(self.entry.visited) / samples_per_turn))
        if (done := self.done) is None or not done.any():
            return turns
        window = self.topology.batch_size * (_BATCHES_PER_WINDOW if self.by_length else 1)
        starts = np.unique(np.flatnonzero(~done) // window) * window
        needed = (starts[:, None] + np.arange(0, window, self.topology.batch_size)) // samples_per_turn
        return np.intersect1d([*needed.flat, turns[-1]], turns).tolist()

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, number: int) -> AnyBatch | LitMMError:
        try:
            numbers = self._samples_of(self._turns[number] * self.topology.ranks + self.topology.rank)
            to_do = numbers if self.done is None else [at for at in numbers if not self.done[at]]
            return evaluation_batch(self.entry, to_do, self.topology.ranks)
        except LitMMError as error:
            return error

    def _samples_of(self, batch: int) -> Sequence[int]:
        """`batch` counts over all ranks."""
        rows, samples = self.topology.batch_size, range(len(self.entry.visited))
        if not self.by_length or rows == 1 or len(samples) <= rows:
            return samples[batch * rows : (batch + 1) * rows]
        place = batch % _BATCHES_PER_WINDOW
        start = (batch - place) * rows
        window = samples[start : start + _BATCHES_PER_WINDOW * rows]
        if window not in self._latest_window:
            self._latest_window.clear()
            self._latest_window[window] = sorted(window, key=self._tokens_of, reverse=True)
        return self._latest_window[window][place * rows : (place + 1) * rows]

    def _tokens_of(self, number: int) -> int:
        producer = self.entry.producer
        try:
            return producer.cost(producer.plan(self.entry.visited.visit(number))).tokens
        except BadSample:  # The batch that gets it reports it.
            return 0


def evaluation_batch(entry: OpenEntry, numbers: Sequence[int], ranks: int) -> AnyBatch:
    """The batch of the entry's samples at these places. Without a good one, it is a filler."""
    dataset, producer = entry.visited, entry.producer
    rows, skipped = {}, {}
    for number in numbers:
        try:
            rows[number] = [producer.render(producer.plan(dataset.visit(number)))]
        except BadSample as error:
            skipped[number] = Skipped(dataset.key(number), str(error))
    batch = producer.collate(list(rows.values()) or [[producer.filler()]], list(skipped.values()), ranks)
    batch.numbers = (*rows, *skipped)
    return batch

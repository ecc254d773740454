"""Lanes: each row slot of the global batch owns its own positions of the stream, and makes rows of them alone.

So a rank plans only its lanes, and it does not matter which rank or worker does it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Protocol

from lit_mm.runtime.seeding import scramble, shuffled, stable_hash


class Cost(NamedTuple):
    tokens: int
    tiles: int


Costs = Callable[[Sequence[int]], Sequence[Cost]]
"""The cost of the sample at each of some positions."""


class Cursor(NamedTuple):
    """How far a lane has come, counted in its own positions."""

    taken: int = 0
    waiting: tuple[int, ...] = ()
    """With packing: those that were looked at and are in no row yet."""


@dataclass(frozen=True)
class Lanes:
    count: int
    """The rows of one optimizer step: batch size × ranks × accumulated batches."""
    seed: int

    def position(self, lane: int, number: int) -> int:
        """The stream is dealt out in rounds, each starting at another lane so that none keeps getting one entry."""
        return number * self.count + (lane + scramble((self.seed + number) % 2**64)) % self.count


class RowMaker(Protocol):
    def row(self, lane: int, cursor: Cursor) -> tuple[list[int], Cursor]:
        """The positions in the lane's next row, and its cursor after that."""


@dataclass(frozen=True)
class InOrder:
    """One sample per row."""

    lanes: Lanes

    def row(self, lane: int, cursor: Cursor) -> tuple[list[int], Cursor]:
        return [self.lanes.position(lane, cursor.taken)], Cursor(cursor.taken + 1)


class ByLength:
    """One sample per row, with rows of like length in a step.

    Each lane sorts a window of its samples. All lanes then go through their windows in the same seeded order, so a
    step gets every lane's shortest, or every lane's third longest. No window reaches into the next epoch.
    """

    def __init__(self, lanes: Lanes, costs: Costs, steps_per_epoch: int, window: int = 16) -> None:
        self.lanes, self.costs, self.steps_per_epoch, self.window = lanes, costs, steps_per_epoch, window
        self._sorted: dict[int, tuple[int, list[int]]] = {}

    def row(self, lane: int, cursor: Cursor) -> tuple[list[int], Cursor]:
        into_epoch = cursor.taken % self.steps_per_epoch
        into_window = into_epoch % self.window
        start = cursor.taken - into_window
        size = min(self.window, self.steps_per_epoch - into_epoch + into_window)
        if self._sorted.get(lane, (-1,))[0] != start:
            positions = [self.lanes.position(lane, number) for number in range(start, start + size)]
            self._sorted[lane] = start, [p for _, p in sorted(zip(self.costs(positions), positions, strict=True))]
        rank = _rank_in_window(self.lanes.seed, start, size, into_window)
        return [self._sorted[lane][1][rank]], Cursor(cursor.taken + 1)


@lru_cache(maxsize=1)
def _rank_in_window(seed: int, start: int, size: int, step: int) -> int:
    """All lanes of a step ask for the same one."""
    return shuffled(step, size, stable_hash(seed, "window", start))


@dataclass(frozen=True)
class Topology:
    """How the rows of an optimizer step are shared among ranks and accumulated batches."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks * self.accumulation

    def lanes(self, batch: int) -> range:
        """The lanes of this rank's `batch`-th batch."""
        first = (batch % self.accumulation * self.ranks + self.rank) * self.batch_size
        return range(first, first + self.batch_size)


class Planned(NamedTuple):
    rows: list[list[int]]
    """The positions in each row."""
    cursors: dict[int, Cursor]
    """Of the batch's lanes, once it is consumed."""


def plan_batches(
    maker: RowMaker,
    topology: Topology,
    start: int,
    cursors: Mapping[int, Cursor] | None,
    every: int = 1,
    offset: int = 0,
) -> Iterator[Planned]:
    """Every `every`-th batch of a rank, from `start + offset` on.

    `cursors` are those of packed lanes at `start`; batches in between are then planned too, to move them on.
    With None each row is one sample, and a lane's cursor is simply the step.
    """
    moved = dict(cursors or {})
    for batch in count(start):
        wanted = (batch - start) % every == offset
        if cursors is None and not wanted:
            continue
        planned = Planned([], {})
        for lane in topology.lanes(batch):
            cursor = Cursor(batch // topology.accumulation) if cursors is None else moved.get(lane, Cursor())
            row, moved[lane] = maker.row(lane, cursor)
            planned.rows.append(row)
            planned.cursors[lane] = moved[lane]
        if wanted:
            yield planned

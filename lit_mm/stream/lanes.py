"""Lanes: each row slot of the global batch owns its own positions of the stream, and makes rows of them alone.

So a rank plans only its lanes, and it does not matter which rank or worker does it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lit_mm.seeding import scramble, stable_hash
from lit_mm.stream.shuffle import shuffled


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
        rank = shuffled(into_window, size, stable_hash(self.lanes.seed, "window", start))
        return [self._sorted[lane][1][rank]], Cursor(cursor.taken + 1)

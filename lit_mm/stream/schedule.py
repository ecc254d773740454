"""A rank's batches, in order, from any point of the stream."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from lit_mm.stream.lanes import Cursor, RowMaker


@dataclass(frozen=True)
class Topology:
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
    """Every `every`-th batch from `start + offset` on.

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

"""A look at the training batches that a run will draw next. Its loader stays where it is."""

import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from statistics import fmean

from lit_mm.batches.flat_rows import bucket
from lit_mm.batches.producer import AnyBatch
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.stream.lanes import Cost

_SECONDS = 3.0
_LEAST_BATCHES = 16
"""One window of `group_by_length`, which has batches of every length."""


class ComingBatches:
    """The `most` next ones, or as many as can be planned in a few seconds. Planning reads no pixel."""

    def __init__(self, loader: TrainLoader, most: int | None) -> None:
        batches = loader.batches_from_here()
        self._stream, self._ranks = batches.stream, loader.topology.ranks
        self._plan = plan = lru_cache(maxsize=32 * loader.topology.global_batch)(self._stream.plan)
        deadline = time.monotonic() + _SECONDS
        sized: list[tuple[Cost, list[list[int]]]] = []
        for planned in islice(batches.rows(plan), most):
            costs = [plan(position).cost for row in planned.rows for position in row]
            sized.append((Cost(sum(cost.tokens for cost in costs), sum(cost.tiles for cost in costs)), planned.rows))
            if len(sized) >= _LEAST_BATCHES and time.monotonic() > deadline:
                break
        self.mean_tokens = fmean(cost.tokens for cost, _ in sized)
        self._longest_by_bucket = {bucket(cost.tokens): rows for cost, rows in sorted(sized)}
        self.buckets = len(self._longest_by_bucket)

    def longest_of_each_bucket(self) -> Iterator[AnyBatch]:
        """The longest of all comes first."""
        for rows in reversed(self._longest_by_bucket.values()):
            rendered = [self._stream.render_row(row, list(map(self._plan, row)))[0] for row in rows]
            yield self._stream.entries[0].producer.collate(rendered, (), self._ranks)

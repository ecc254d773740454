"""A look at the training batches that a run will draw next. Its loader stays where it is."""

import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from statistics import fmean

from lit_mm.batches.flat_rows import bucket
from lit_mm.batches.producer import AnyBatch
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.worker_batches import TrainingBatches, TrainingStream
from lit_mm.stream.lanes import Cost

_SECONDS = 3.0
_LEAST_BATCHES = 16
"""One window of `group_by_length`, which has batches of every length."""


class ComingBatches:
    """The `most` next ones, or as many as can be planned in a few seconds. Planning reads no pixel."""

    def __init__(self, pipeline: Pipeline, loader: TrainLoader, most: int | None) -> None:
        self._stream, self._ranks = (
            TrainingStream.of(pipeline.entries["train"], pipeline.options),
            loader.topology.ranks,
        )
        self._plan = plan = lru_cache(maxsize=32 * loader.topology.global_batch)(self._stream.plan)
        progress, deadline = loader.progress, time.monotonic() + _SECONDS
        place = progress.steps_per_epoch, progress.batches, dict(progress.cursors)
        self._planned: list[tuple[Cost, list[list[int]]]] = []
        for planned in islice(TrainingBatches(self._stream, loader.topology, *place).rows(plan), most):
            costs = [plan(position).cost for row in planned.rows for position in row]
            total = Cost(sum(cost.tokens for cost in costs), sum(cost.tiles for cost in costs))
            self._planned.append((total, planned.rows))
            if len(self._planned) >= _LEAST_BATCHES and time.monotonic() > deadline:
                break

    @property
    def mean_tokens(self) -> float:
        return fmean(cost.tokens for cost, _ in self._planned)

    def longest_of_each_bucket(self) -> Iterator[AnyBatch]:
        """The longest of all comes first."""
        longest = {bucket(cost.tokens): rows for cost, rows in sorted(self._planned)}
        for rows in reversed(longest.values()):
            rendered = [self._stream.render_row(row, list(map(self._plan, row)))[0] for row in rows]
            yield self._stream.entries[0].producer.collate(rendered, (), self._ranks)

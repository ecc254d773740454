"""A look at the training batches that a run will draw next. Its loader stays where it is."""

import time
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from lit_mm.batches.producer import AnyBatch
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.worker_batches import TrainingBatches, TrainingStream
from lit_mm.stream.lanes import Cost

_SECONDS = 3.0
_LEAST_BATCHES = 16
"""One window of `group_by_length`, which has batches of every length."""


@dataclass(frozen=True)
class ComingBatches:
    mean_tokens: float
    longest: AnyBatch
    """The one with the most tokens."""

    @classmethod
    def of(cls, pipeline: Pipeline, loader: TrainLoader, most: int | None) -> "ComingBatches":
        """Of the `most` next batches, or as many as can be planned in a few seconds. Only the longest is rendered."""
        stream, progress = TrainingStream.of(pipeline.entries["train"], pipeline.options), loader.progress
        batches = TrainingBatches(
            stream, loader.topology, progress.steps_per_epoch, progress.batches, dict(progress.cursors)
        )
        plan, deadline = lru_cache(maxsize=32 * loader.topology.global_batch)(stream.plan), time.monotonic() + _SECONDS
        sized: list[tuple[Cost, list[list[int]]]] = []
        for planned in islice(batches.rows(plan), most):
            costs = [plan(position).cost for row in planned.rows for position in row]
            sized.append((Cost(*map(sum, zip(*costs, strict=True))), planned.rows))
            if len(sized) >= _LEAST_BATCHES and time.monotonic() > deadline:
                break
        rows = [stream.render_row(positions, list(map(plan, positions)))[0] for positions in max(sized)[1]]
        longest = stream.entries[0].producer.collate(rows, (), loader.topology.ranks)
        return cls(sum(cost.tokens for cost, _ in sized) / len(sized), longest)

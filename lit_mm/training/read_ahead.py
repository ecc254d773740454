"""Look at the batches that a run will draw, ahead of it. Its own loaders and counts stay as they are."""

import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from statistics import fmean
from typing import cast

from lightning.pytorch import Trainer

from lit_mm.batches.flat_rows import bucket
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.batches.producer import AnyBatch
from lit_mm.errors import ConfigError
from lit_mm.pipeline.loaders import EvalLoader, TrainLoader
from lit_mm.pipeline.worker_batches import EvaluationBatches
from lit_mm.runtime.console import with_progress
from lit_mm.stream.lanes import Cost, Topology
from lit_mm.training.losses.dpo import pair_entries

_SECONDS = 3.0
_LEAST_BATCHES = 16
"""One window of `group_by_length`, which has batches of every length."""


class ComingBatches:
    """The `most` next training batches, or as many as can be planned in a few seconds, without pixels."""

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


class ComingPairs:
    """This rank's batches of pairs from the run's start, with the augmentation and the prompts that they will have."""

    def __init__(self, trainer: Trainer) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        self._trainer, self._allowance, self.pipeline = trainer, data.own_process().allowance, data.pipeline
        self._topology = Topology(
            data.options.batch_size, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        )

    def steps(self) -> int:
        """The most optimizer steps that the run can take."""
        trainer, per_epoch = self._trainer, self.pipeline.stream.steps_per_epoch(self._topology)
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        if not (limits := [limit for limit in (trainer.max_steps, epochs * per_epoch) if limit >= 0]):
            raise ConfigError(
                "the reference's log-probabilities are stored before the first step, so the run needs an end. "
                "Set trainer.max_steps or trainer.max_epochs."
            )
        return min(limits)

    def training_batches(self, steps: int) -> Iterator[PairBatch]:
        loader = TrainLoader(self.pipeline.stream, self._topology, _uncounted, False, self._allowance)
        try:
            batches = range(steps * self._topology.accumulation)
            for _ in with_progress(batches, "DPO's reference: train", shown=self._trainer.is_global_zero):
                yield cast(PairBatch, loader.next_batch())
        finally:
            loader.close()

    def evaluation_batches(self, stage: str) -> Iterator[PairBatch]:
        trainer, options = self._trainer, self.pipeline.options
        topology = Topology(options.eval_rows, trainer.global_rank, trainer.world_size)
        for entry in pair_entries(self.pipeline, stage).values():
            loader = EvalLoader(EvaluationBatches(entry, topology), self._allowance.workers(options), _uncounted)
            batches = with_progress(loader, f"DPO's reference: {entry.dataset.label}", shown=trainer.is_global_zero)
            yield from cast(Iterator[PairBatch], batches)


def _uncounted(batch: AnyBatch) -> None:
    """The run itself counts each sample, and reports the bad ones."""

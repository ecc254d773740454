"""The loaders: they run the workers, and hand their batches over in order.

They are no DataLoaders, so a trainer adds no sampler of its own, which would repeat samples to even out the ranks.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from lit_mm import migrations
from lit_mm.batches.batch import Batch
from lit_mm.batches.producer import AnyBatch
from lit_mm.errors import ConfigError, warn
from lit_mm.pipeline.allowance import Allowance, WaitWatch
from lit_mm.pipeline.progress import Progress, identity_of
from lit_mm.pipeline.worker_batches import (
    EvaluationBatches,
    SharedCosts,
    TrainingBatch,
    TrainingBatches,
    TrainingStream,
)
from lit_mm.pipeline.workers import Workers
from lit_mm.runtime.console import show, with_progress
from lit_mm.runtime.ranks import started, world_size
from lit_mm.stream.lanes import Cursor, Topology


class TrainLoader:
    """One endless stream, cut into epochs of a fixed number of optimizer steps.

    It has a length, so Lightning does not read ahead of the model. Its workers live across epochs.
    Its batches are typed as `Batch`; entries of another kind, such as `layout`, give their own.
    """

    def __init__(
        self,
        stream: TrainingStream,
        topology: Topology,
        observe: Callable[[AnyBatch], None],
        prints_first_batch: bool,
        allowance: Allowance,
    ) -> None:
        self.topology, self._stream = topology, stream
        self.progress = self._at_the_beginning()
        self.trainer_ends_epochs = False
        """True under a trainer that knows how much of a resumed epoch is left, and stops there by itself."""
        self.outdated = False
        """True once the pipeline has loaded a state that this loader cannot follow."""
        self._options, self._observe = stream.options, observe
        self._workers, self._prints_next_batch = allowance.workers(stream.options), prints_first_batch
        self._watch = WaitWatch(self._workers, allowance, topology.accumulation, speaks=topology.rank == 0)
        # The finalizer holds this list too. As part of a garbage cycle, the DataLoader's queues would die before it
        # could use them to stop its workers, and it would wait 5 s for each.
        self._running: list[Iterator[TrainingBatch]] = []
        weakref.finalize(self, _release, self._running, os.getpid())

    def __len__(self) -> int:
        return self.progress.steps_per_epoch * self.topology.accumulation

    def __iter__(self) -> Iterator[Batch]:
        """A generator, so it reads the cursor at its first `next`: Lightning may call `iter` before it loads state."""
        done = 0 if self.trainer_ends_epochs else self.progress.batches % len(self)
        for _ in range(len(self) - done):
            yield self.next_batch()

    def next_batch(self) -> Batch:
        """Whatever the epoch."""
        if self.outdated:
            raise ConfigError(
                "this loader has other few-shot shots than the state that was loaded after it was made. "
                "Load the state first, and then ask for the loader."
            )
        _check_ranks(self.topology.ranks)
        # Workers that fail are not put back, so the next call starts new ones at the cursor.
        with self._watch.waiting(first=not self._running):
            running = self._running.pop() if self._running else self._workers.run(self.batches_from_here())
            batch, cursors = next(running)
        self._running.append(running)
        self.progress.batches += 1
        if self._options.packing:
            self.progress.cursors.update(cursors)
        if self._prints_next_batch and (description := self._stream.entries[0].producer.describe(batch)):
            show(description)
        self._prints_next_batch = False
        self._observe(batch)
        return cast(Batch, batch)

    def batches_from_here(self) -> TrainingBatches:
        """Drawing from them does not move the loader."""
        progress, shared = self.progress, SharedCosts() if self._workers.count > 1 else None
        return TrainingBatches(
            self._stream, self.topology, progress.steps_per_epoch, progress.batches, dict(progress.cursors), shared
        )

    def skip(self, batches: int) -> None:
        """Move on without reading a pixel. Packed rows have to be planned on the way; others are a jump."""
        if self._options.packing:
            passed = islice(self.batches_from_here().rows(self._stream.plan), batches)
            for planned in with_progress(passed, "Packing the earlier steps", batches, self.topology.rank == 0):
                self.progress.cursors |= planned.cursors
        self.progress.batches += batches
        self.close()

    def close(self) -> None:
        """Stop the workers. The next batch starts them again at the cursor."""
        self._running.clear()

    def go_to(self, state: Mapping[str, Any] | None) -> None:
        """To a state's place in the stream, or without one to its beginning."""
        if state is not None:
            self.load_state_dict(state)
            return
        self.progress = self._at_the_beginning()
        self.close()

    def _at_the_beginning(self) -> Progress:
        topology, stream = self.topology, self._stream
        return Progress(
            topology.global_batch, topology.accumulation, stream.steps_per_epoch(topology), identity_of(stream)
        )

    def state_dict(self) -> dict[str, Any]:
        return self.progress.state(self.topology, bool(self._options.packing))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded, identity = Progress.from_state(state), self.progress.identity
        of_earlier = [entry.dataset for entry in self._stream.entries if loaded.is_earlier]
        reselected = migrations.reselected(of_earlier, loaded.reread)
        loaded.check_resumable(self.topology, identity, bool(self._options.allow_changed_data), reselected)
        if self._options.steps_per_epoch not in (None, loaded.steps_per_epoch):
            warn(f"steps_per_epoch stays {loaded.steps_per_epoch}, as in the run that is resumed.")
        if self._options.packing and not loaded.cursors:  # Packing was turned on in mid-run.
            loaded.cursors = dict.fromkeys(range(loaded.global_batch), Cursor(loaded.batches // loaded.accumulation))
        loaded.identity, loaded.reread, loaded.is_earlier = identity, [], False
        self.progress = loaded
        self.close()


class EvalLoader:
    """The batches of one val, test or predict entry. Each sample comes once, whatever the number of ranks."""

    def __init__(
        self,
        batches: EvaluationBatches,
        workers: Workers,
        observe: Callable[[AnyBatch], None],
        check_budget: Callable[[], None] | None = None,
    ) -> None:
        self._batches, self._observe, self._check_budget = batches, observe, check_budget
        self._workers = replace(workers, count=min(workers.count, len(self) if len(self) > 1 else 0))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        _check_ranks(self._batches.topology.ranks)
        for number, batch in enumerate(self._workers.run(self._batches), 1):
            self._observe(batch)
            # The check makes ranks wait for each other, so they take it only at batches 1, 2, 4, ... and the last.
            is_due = self._batches.topology.ranks == 1 or number.bit_count() == 1 or number == len(self)
            if self._check_budget and is_due:
                self._check_budget()
            yield cast(Batch, batch)


_inherited: list[object] = []


def _release(running: list[Iterator[TrainingBatch]], owner: int) -> None:
    if os.getpid() == owner:
        running.clear()
    else:  # A forked process must not stop its parent's workers.
        _inherited.append(running)


def _check_ranks(ranks: int) -> None:
    if started() and world_size() != ranks:
        raise ConfigError(
            "this loader was made before the run's ranks existed, so each would get the same batches. "
            "Give the Trainer the DataModule, not its loaders; in a loop of your own, start the process group first."
        )

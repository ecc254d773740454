"""The training loader: one endless stream, cut into epochs of a fixed number of optimizer steps."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from lit_mm.errors import LitMMError
from lit_mm.loading.costs import SharedCosts
from lit_mm.loading.feed import Feed, Resolved
from lit_mm.loading.progress import Progress
from lit_mm.loading.workers import Workers, check_ranks
from lit_mm.stream.lanes import ByLength, Cost, Costs, Cursor, InOrder, Lanes, RowMaker
from lit_mm.stream.packing import Packer
from lit_mm.stream.schedule import Planned, Topology, plan_batches

_PROBED_SAMPLES = 256


@dataclass(frozen=True)
class Arrangement:
    """How samples are put into rows."""

    max_length: int
    packing: bool = False
    max_row_tiles: int | None = None
    group_by_length: bool = True

    @property
    def room(self) -> Cost:
        return Cost(self.max_length, self.max_row_tiles or 1 << 20)

    def maker(self, lanes: Lanes, costs: Costs, steps_per_epoch: int) -> RowMaker:
        if self.packing:
            return Packer(lanes, costs, *self.room)
        return ByLength(lanes, costs, steps_per_epoch) if self.group_by_length and lanes.count > 1 else InOrder(lanes)

    def samples_per_row(self, feed: Feed[Any]) -> float:
        """With packing, measured by packing the start of the stream."""
        if not self.packing:
            return 1.0
        packer = self.maker(Lanes(1, 0), lambda positions: [feed.resolve(p).cost for p in positions], 1)
        samples, rows, cursor = 0, 0, Cursor()
        while samples < _PROBED_SAMPLES:
            row, cursor = packer.row(0, cursor)
            samples, rows = samples + len(row), rows + 1
        return samples / rows


class _Batches(IterableDataset[Any]):
    """From `progress` on, without end. Workers take turns, and the DataLoader keeps their order."""

    def __init__(self, loader: "TrainLoader") -> None:
        self.feed, self.arrangement, self.collate = loader.feed, loader.arrangement, loader.collate
        self.topology, self.steps_per_epoch = loader.topology, loader.progress.steps_per_epoch
        self.start, self.cursors = loader.progress.batches, dict(loader.progress.cursors)
        self.costs = SharedCosts() if loader.workers.count > 1 else None

    def plans(self, resolve: Callable[[int], Resolved]) -> Iterator[Planned]:
        worker = get_worker_info()
        costs: Costs = lambda positions: [resolve(position).cost for position in positions]  # noqa: E731
        if self.costs is not None:
            costs = partial(self.costs.lookup, lambda position: resolve(position).cost)
        lanes = Lanes(self.topology.global_batch, self.feed.mix.seed)
        maker = self.arrangement.maker(lanes, costs, self.steps_per_epoch)
        cursors = self.cursors if self.arrangement.packing else None
        turn = (worker.num_workers, worker.id) if worker else (1, 0)
        return plan_batches(maker, self.topology, self.start, cursors, *turn)

    def __iter__(self) -> Iterator[Any]:
        resolve = lru_cache(maxsize=32 * self.topology.batch_size * self.topology.accumulation)(self.feed.resolve)
        try:
            for planned in self.plans(resolve):
                made = [self.feed.row(positions, self.arrangement.room, resolve) for positions in planned.rows]
                batch = self.collate([row for row, _ in made], skipped=[item for _, bad in made for item in bad])
                yield batch, {lane: (cursor.taken, cursor.waiting) for lane, cursor in planned.cursors.items()}
        except LitMMError as error:
            yield error


_inherited: list[Any] = []


def _release(running: list[Iterator[Any]], owner: int) -> None:
    if os.getpid() == owner:
        running.clear()
    else:  # A forked process must not stop its parent's workers.
        _inherited.append(running)


class TrainLoader:
    """Not a DataLoader, so Lightning leaves it alone; sized, so Lightning does not read ahead of the model.

    The workers live across epochs, and start again only when a state is loaded.
    """

    def __init__(
        self,
        feed: Feed[Any],
        arrangement: Arrangement,
        collate: Callable[..., Any],
        topology: Topology,
        workers: Workers,
        *,
        samples_per_epoch: int,
        steps_per_epoch: int | None,
        identity: Mapping[str, str],
        allow_changes: bool,
        observe: Callable[[Any], None],
    ) -> None:
        self.feed, self.arrangement, self.collate = feed, arrangement, collate
        self.topology, self.workers = topology, workers
        self.allow_changes, self.observe = allow_changes, observe
        self.samples_per_step = topology.global_batch * arrangement.samples_per_row(feed)
        steps = steps_per_epoch or math.ceil(samples_per_epoch / self.samples_per_step)
        self.progress = Progress(topology.global_batch, topology.accumulation, steps, dict(identity))
        self.counted_outside = False
        """True under a Trainer, which knows how much of a resumed epoch is left and stops by itself."""
        # Held from outside too. As part of a garbage cycle, the DataLoader's queues would die before it could use
        # them to stop its workers, and it would wait 5 s for each.
        self._running: list[Iterator[Any]] = []
        weakref.finalize(self, _release, self._running, os.getpid())

    def __len__(self) -> int:
        return self.progress.steps_per_epoch * self.topology.accumulation

    def __iter__(self) -> Iterator[Any]:
        """A generator, so it reads the cursor at its first `next`: Lightning may call `iter` before it loads state."""
        check_ranks(self.topology.ranks)
        for _ in range(len(self) - (0 if self.counted_outside else self.progress.batches % len(self))):
            running = self._running.pop() if self._running else self.workers.run(_Batches(self))
            batch, cursors = next(running)
            self._running.append(running)
            self.progress.batches += 1
            if self.arrangement.packing:
                self.progress.cursors.update({lane: Cursor(t, tuple(w)) for lane, (t, w) in cursors.items()})
            self.observe(batch)
            yield batch

    def skip(self, batches: int) -> None:
        """Move on without reading a pixel. Packed rows have to be planned on the way; others are a jump."""
        if self.arrangement.packing:
            for planned in islice(_Batches(self).plans(self.feed.resolve), batches):
                self.progress.cursors |= planned.cursors
        self.progress.batches += batches
        self.close()

    def close(self) -> None:
        """Stop the workers. The next batch starts them again at the cursor."""
        self._running.clear()

    def state_dict(self) -> dict[str, Any]:
        return self.progress.state(self.topology, self.arrangement.packing)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded, identity = Progress.from_state(state), self.progress.identity
        loaded.check_resumable(self.topology, identity, self.allow_changes)
        if self.arrangement.packing and not loaded.cursors:  # Packing was turned on in mid-run.
            loaded.cursors = dict.fromkeys(range(loaded.global_batch), Cursor(loaded.batches // loaded.accumulation))
        loaded.identity = identity
        self.progress = loaded
        self.close()

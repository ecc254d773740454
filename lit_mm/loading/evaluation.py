"""The loader of one val, test or predict entry. Each sample comes once, whatever the number of ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import Dataset

from lit_mm.errors import BadSample, LitMMError
from lit_mm.loading.feed import Producer
from lit_mm.loading.workers import Workers, check_ranks
from lit_mm.results import Skipped
from lit_mm.stream.schedule import Topology


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Batches are formed without regard to ranks and dealt out whole. Fillers make the ranks' counts equal."""

    entry: Producer[Any]
    collate: Callable[..., Any]
    topology: Topology
    filler: Any

    def __len__(self) -> int:
        return math.ceil(len(self.entry.dataset) / (self.topology.batch_size * self.topology.ranks))

    def __getitem__(self, number: int) -> Any:
        first = (number * self.topology.ranks + self.topology.rank) * self.topology.batch_size
        rows, skipped = [], []
        for sample in range(first, min(first + self.topology.batch_size, len(self.entry.dataset))):
            try:
                rows.append([self.entry.encode(self.entry.prepare(sample))])
            except BadSample as error:
                skipped.append(Skipped(self.entry.dataset.key(sample), str(error)))
            except LitMMError as error:
                return error
        return self.collate(rows or [[self.filler]], skipped=skipped)


class EvalLoader:
    """Not a DataLoader, so that Lightning adds no sampler, which would repeat samples to even out the ranks."""

    def __init__(
        self,
        entry: Producer[Any],
        collate: Callable[..., Any],
        topology: Topology,
        workers: Workers,
        filler: Any,
        observe: Callable[[Any], None],
    ) -> None:
        self._batches, self._observe = _Batches(entry, collate, topology, filler), observe
        self._workers = replace(workers, count=min(workers.count, len(self) - 1))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        check_ranks(self._batches.topology.ranks)
        for batch in self._workers.run(self._batches):
            self._observe(batch)
            yield batch

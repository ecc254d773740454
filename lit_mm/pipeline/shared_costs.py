"""Lengths of upcoming samples, worked out once for all the workers of a rank."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lit_mm.runtime.seeding import scramble
from lit_mm.stream.lanes import Cost

_SLOTS = 1 << 16


class SharedCosts:
    """A table in shared memory. It needs no lock: a cost is a pure function of its position, so a race only
    repeats work, and each slot carries a check of its position and value, so a torn write reads as a miss.
    """

    def __init__(self) -> None:
        self._table = torch.zeros(_SLOTS, 2, dtype=torch.int64).share_memory_()

    def lookup(self, measure: Callable[[int], Cost], positions: Sequence[int]) -> list[Cost]:
        table, worker = self._table.numpy().view(np.uint64), get_worker_info()
        # Workers that ask at the same moment each start elsewhere, and find the rest done by the others.
        start = worker.id * len(positions) // worker.num_workers if worker else 0
        costs = {}
        for position in (*positions[start:], *positions[:start]):
            slot = scramble(position) % _SLOTS
            check, value = table[slot].tolist()
            if check != (position + 1) ^ scramble(value):
                cost = measure(position)
                value = cost.tokens << 24 | cost.tiles
                table[slot] = np.array([(position + 1) ^ scramble(value), value], np.uint64)
            costs[position] = Cost(value >> 24, value & (1 << 24) - 1)
        return [costs[position] for position in positions]

"""Shared memory: how much is left, and the buffers in which a worker lends its batches to the training process.

A new buffer costs a file, a handshake to pass it on, and a fault for each page on both sides. So a worker fills one
again, but only once nothing refers to its contents: at the moment when torch would free an ordinary tensor's memory.
"""

import math
import os
import shutil
import weakref
from collections.abc import Collection
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lit_mm.runtime.torch_private import new_shared_storage

Bytes = NDArray[np.uint8]
LEAST_BUFFER = 1 << 16
"""Fewer bytes are not worth a buffer."""
_RESERVE = 16 << 20
_WRITERS = 16
"""So many workers may find room at the same moment, and all of them get it."""
_FREE, _LENT, _RETIRED = range(3)
"""A buffer's state, in its last byte. The worker sets `_LENT`, and the borrower answers with one of the others."""
_MOST_IDLE_BATCHES = 16
_MOST_OVERSIZE = 4
"""A buffer holds no batch that is this many times smaller."""


def free_bytes() -> float:
    """Only Linux sets a limit of its own. Containers often have just 64 MB."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return math.inf


def has_room(size: int) -> bool:
    return free_bytes() >= _WRITERS * size + _RESERVE


def bytes_of(storage: torch.UntypedStorage) -> Bytes:
    """The same memory."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


class Loan(NamedTuple):
    """What the borrower is told of a buffer that has been filled for it."""

    number: int
    size: int
    storage: torch.UntypedStorage | None
    """Sent with a buffer's first loan only."""


class _Buffer:
    def __init__(self, number: int, capacity: int) -> None:
        self.number, self.capacity = number, capacity
        self.storage = new_shared_storage(capacity + 1)
        self.memory = bytes_of(self.storage)
        self.memory[-1] = _FREE
        self.ever_lent = False
        self.idle_batches = 0
        self._contents: weakref.ref[Bytes] | None = None

    @property
    def is_free(self) -> bool:
        """Whether neither the borrower nor the worker still refers to its contents."""
        return self.memory[-1] == _FREE and (self._contents is None or self._contents() is None)

    def take(self, size: int) -> Bytes:
        contents = self.memory[:size]
        self._contents, self.idle_batches = weakref.ref(contents), 0
        return contents


class Lender:
    """A worker's buffers. There are as many as batches are in use, so a borrower that keeps them never blocks it."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._numbers = count()

    def empty(self, size: int) -> torch.Tensor | None:
        """Flat uint8 to be filled and lent, or None if there is no room."""
        free = sorted((buffer for buffer in self._buffers if buffer.is_free), key=lambda buffer: buffer.capacity)
        for buffer in free:
            if size <= buffer.capacity <= _MOST_OVERSIZE * size:
                return torch.from_numpy(buffer.take(size))
        capacity = size
        if free:  # Sizes vary, so the new buffer takes the place of an old one, and has room to spare.
            self._buffers.remove(max(free, key=lambda buffer: buffer.idle_batches))
            capacity += size // 4
        if not has_room(size):
            return None
        try:
            self._buffers.append(_Buffer(next(self._numbers), capacity))
        except RuntimeError:  # Another process took the room.
            return None
        return torch.from_numpy(self._buffers[-1].take(size))

    def lend(self, storage: torch.UntypedStorage) -> Loan | None:
        """Memory that is not from `empty` is copied to a buffer first. None if there is no room for that."""
        for buffer in self._buffers:
            if buffer.storage.data_ptr() == storage.data_ptr() and buffer.memory[-1] == _FREE:
                loan = Loan(buffer.number, storage.nbytes(), None if buffer.ever_lent else buffer.storage)
                buffer.memory[-1], buffer.ever_lent = _LENT, True
                return loan
        if (copy := self.empty(storage.nbytes())) is None:
            return None
        copy.numpy()[:] = bytes_of(storage)
        return self.lend(copy.untyped_storage())

    def end_batch(self) -> list[int]:
        """Let go of the buffers that are retired or long idle, and give the numbers of the others."""
        for buffer in self._buffers:
            buffer.idle_batches += 1
        self._buffers = [
            buffer
            for buffer in self._buffers
            if buffer.memory[-1] != _RETIRED and buffer.idle_batches <= _MOST_IDLE_BATCHES
        ]
        return [buffer.number for buffer in self._buffers]


class Borrower:
    """The training process's side of one worker's buffers."""

    def __init__(self) -> None:
        self._memories: dict[int, Bytes] = {}

    def borrow(self, loan: Loan) -> torch.UntypedStorage:
        """Every tensor, view and array of the storage keeps it alive, and its end gives the buffer back."""
        if loan.storage is not None:
            self._memories[loan.number] = bytes_of(loan.storage)
        memory = self._memories[loan.number]
        contents = memory[: loan.size]
        weakref.finalize(contents, _give_back, memory, _forks).atexit = False
        return torch.from_numpy(contents).untyped_storage()

    def keep_only(self, numbers: Collection[int]) -> None:
        """The other buffers end with the last tensor that is in them."""
        self._memories = {number: memory for number, memory in self._memories.items() if number in numbers}


def _give_back(memory: Bytes, forks_at_loan: int) -> None:
    """A process that was forked meanwhile has the batch too, and neither knows when the other is done with it."""
    memory[-1] = _FREE if _forks == forks_at_loan else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


_forks = 0
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_count_fork)

_lenders: dict[int, Lender] = {}
"""By process id, so that a process which a worker forks does not fill the worker's buffers."""


def own_lender() -> Lender:
    return _lenders.setdefault(os.getpid(), Lender())

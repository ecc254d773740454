"""How an item gets from a worker to the training process: large tensors in lent buffers, the rest through a pipe."""

import io
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.reduction import ForkingPickler
from os import getpid
from typing import Any
from weakref import WeakValueDictionary

import torch

from lit_mm.errors import warn
from lit_mm.runtime.shared_memory import LEAST_BUFFER, Borrower, Bytes, Loan, bytes_of, own_lender

MORE_SHARED_MEMORY = "Make it larger, as with `docker run --shm-size=8g`"
_hand_overs: WeakValueDictionary[str, "HandOver"] = WeakValueDictionary()
"""By name. Each ends with its DataLoader, and lets go of the buffers then."""


class HandOver:
    """The `collate_fn` of one DataLoader. Its copies in the workers pack the items, and it borrows their buffers."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.borrowers: defaultdict[int, Borrower] = defaultdict(Borrower)
        """By the worker's process id."""
        _hand_overs[self.name] = self

    def __call__(self, item: object) -> "_Parcel":
        content = io.BytesIO()
        _Packer(content, self.name).dump(item)
        return _Parcel(self.name, content.getvalue(), own_lender().end_batch())


@dataclass(frozen=True)
class _Parcel:
    """An item, pickled by the worker's main thread. It arrives as the item itself.

    The queue would pickle it in a thread that drops what fails, and the trainer would wait for it forever.
    """

    hand_over: str
    content: bytes
    buffers: Sequence[int]
    """The numbers of all that the worker may lend again."""

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _unpacked, (self.hand_over, getpid(), self.content, self.buffers)


class _Packer(ForkingPickler):
    def __init__(self, file: io.BytesIO, hand_over: str) -> None:
        super().__init__(file)
        self._hand_over = hand_over

    def reducer_override(self, value: object) -> Any:
        """torch takes each tensor apart into its shape and its storage, and would give each storage a new file."""
        if type(value) is torch.Tensor and _is_small_and_integer(value):
            return torch.from_numpy, (value.numpy(),)
        if not isinstance(value, torch.UntypedStorage) or value.device.type != "cpu" or value.is_shared():
            return NotImplemented
        if value.nbytes() < LEAST_BUFFER:
            return _piped, (bytes_of(value),)
        if loan := own_lender().lend(value):
            return _borrowed, (self._hand_over, getpid(), loan)
        return _piped_for_want_of_room, (bytes_of(value),)


def _is_small_and_integer(tensor: torch.Tensor) -> bool:
    """A batch has many such tensors, as its ids, and they are quicker to pickle as arrays."""
    plain = tensor.is_cpu and tensor.dtype == torch.int64 and tensor.layout == torch.strided
    return plain and tensor.nbytes < LEAST_BUFFER and tensor.is_contiguous()


def _unpacked(hand_over: str, worker: int, content: bytes, buffers: Sequence[int]) -> object:
    item = pickle.loads(content)
    _hand_overs[hand_over].borrowers[worker].keep_only(buffers)
    return item


def _borrowed(hand_over: str, worker: int, loan: Loan) -> torch.UntypedStorage:
    return _hand_overs[hand_over].borrowers[worker].borrow(loan)


def _piped(content: Bytes) -> torch.UntypedStorage:
    return torch.from_numpy(content).clone().untyped_storage()  # The clone is aligned for any type.


def _piped_for_want_of_room(content: Bytes) -> torch.UntypedStorage:
    _warn_of_pipes()
    return _piped(content)


@cache
def _warn_of_pipes() -> None:
    warn(f"/dev/shm has too little room for the batches, so they take a slower way. {MORE_SHARED_MEMORY}.")

"""Run a dataset of whole batches in DataLoader workers."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from lit_mm.errors import ConfigError, LitMMError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Workers:
    count: int = 0
    prefetch: int = 2
    pin_memory: bool = False
    start_method: str | None = None

    def run(self, dataset: Dataset[Any]) -> Iterator[Any]:
        """The dataset's items. It hands over our errors as items, so that they arrive without a worker's traceback."""
        options: dict[str, Any] = {}
        if self.count:
            start = partial(_start_worker, _running(os.getpid()))
            options = {
                "prefetch_factor": self.prefetch,
                "multiprocessing_context": self.start_method,
                "worker_init_fn": start,
            }
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.count,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Else each start would draw from, and move, the model's generator.
            **options,
        )
        for item in loader:
            if isinstance(item, LitMMError):
                raise item
            yield item


def check_ranks(ranks: int) -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() != ranks:
        raise ConfigError(
            "this loader was made before the run's ranks existed, so each would get the same batches. "
            "Give the Trainer the DataModule, not its loaders."
        )


def _unchanged(item: Any) -> Any:
    return item


@cache
def _running(pid: int) -> torch.Tensor:
    """A shared flag that is cleared as this process exits, just before multiprocessing terminates its children."""
    flag = torch.ones(1, dtype=torch.uint8).share_memory_()
    Finalize(None, flag.numpy().fill, args=(0,), exitpriority=0)
    return flag


def _start_worker(running: torch.Tensor, worker: int) -> None:
    # Schedulers send SIGTERM to every process of a job, and the trainer needs its workers until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None if running.item() else os._exit(0))
    # glibc would give each image's memory back to the system, and fault it in again for the next.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)

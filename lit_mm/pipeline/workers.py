"""Worker processes: how they start and end."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from lit_mm.errors import LitMMError
from lit_mm.pipeline.hand_over import HandOver
from lit_mm.runtime import torch_private
from lit_mm.runtime.signals import STOP_SIGNALS, end_with
from lit_mm.sources.storage import reach

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class WorkerDied(LitMMError, RuntimeError):
    """A worker process ended while its batches were still needed."""


@dataclass(frozen=True)
class Workers:
    count: int = 0
    prefetch: int = 2
    pin_memory: bool = False
    start_method: str | None = None

    def holding(self, batches: int) -> "Workers":
        """With so few workers and so little prefetching that they make at most this many batches ahead."""
        count = min(self.count, batches)
        return replace(self, count=count, prefetch=min(self.prefetch, batches // max(1, count)))

    def run(self, dataset: Dataset[T | LitMMError]) -> Iterator[T]:
        """The dataset's items. An error among them is raised."""
        options: dict[str, Any] = {}
        if self.count:
            options = {
                "prefetch_factor": self.prefetch,
                "multiprocessing_context": self.start_method,
                "worker_init_fn": partial(_start_worker, _running(os.getpid()), reach.named_servers),
            }
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=HandOver() if self.count else _unchanged,
            num_workers=self.count,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Else each start would draw from, and move, the model's generator.
            **options,
        )
        with self._signals_held_back():
            items = iter(loader)
        processes = torch_private.worker_processes(items)
        torch_private.end_reads_with_the_workers(items)
        try:
            for item in items:
                if isinstance(item, LitMMError):
                    raise item
                yield item
        except (RuntimeError, ConnectionError, FileNotFoundError, EOFError):
            _name_a_dead_worker(processes)
            raise
        finally:
            del items, loader  # An error's traceback would keep the workers and their buffers alive.

    @contextlib.contextmanager
    def _signals_held_back(self) -> Iterator[None]:
        """New workers inherit the mask, which shields them until they have their own handlers."""
        method = self.start_method or multiprocessing.get_start_method(allow_none=True)
        if not self.count or method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
            yield  # A fork server would keep the mask for processes that are not ours.
            return
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _name_a_dead_worker(processes: Sequence[BaseProcess]) -> None:
    """torch names the signal only if its SIGCHLD handler is first to notice, and not a read from the dying worker."""
    ended = wait([process.sentinel for process in processes], timeout=1) if processes else []
    for process in processes:
        if process.sentinel in ended:
            process.join(1)
        if (code := process.exitcode or 0) < 0:
            hint = " If memory ran out, lower num_workers or prefetch_factor." if code == -signal.SIGKILL else ""
            cause = f"signal {-code} ({signal.strsignal(-code)})"
            raise WorkerDied(f"a data worker (pid {process.pid}) was killed by {cause}.{hint}") from None


def _unchanged(item: T) -> T:
    return item


@cache
def _running(pid: int) -> torch.Tensor:
    """A shared flag that is cleared as this process exits, just before multiprocessing terminates its children."""
    flag = torch.ones(1, dtype=torch.uint8).share_memory_()
    Finalize(None, flag.numpy().fill, args=(0,), exitpriority=0)
    return flag


def _start_worker(running: torch.Tensor, named_servers: set[str], worker: int) -> None:
    reach.named_servers.update(named_servers)  # A worker that is not forked starts with none.
    # Schedulers and terminals signal every process of a job, and the trainer needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None if running.item() else os._exit(0))
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    end_with(os.getppid())  # torch's own watch ends the loop, but the worker then waits to flush its queue.
    cv2.setNumThreads(0)  # The workers give the parallelism, and OpenCV's own threads do not survive a fork.
    # glibc would give each image's memory back to the system, and fault it in again for the next.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)

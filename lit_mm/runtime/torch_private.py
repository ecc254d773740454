"""Every use of torch's private names, for which it offers no public way. A test fails when one of them goes."""

import io
import os
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory. The public `share_memory_` would allocate them twice and copy them."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(size)
    return storage


def worker_processes(items: object) -> list[BaseProcess]:
    """The workers behind a DataLoader's iterator."""
    return list(getattr(items, "_workers", ()))


def end_reads_with_the_workers(items: object) -> None:
    """Have a DataLoader's iterator raise EOFError when a worker is killed while it writes an item.

    torch would wait forever for the rest, whatever its `timeout`. Only its SIGCHLD handler ends that wait, and a loader
    that starts off the main thread has none.
    """
    pipe: Any = getattr(getattr(items, "_worker_result_queue", None), "_reader", None)
    if hasattr(pipe, "_recv"):
        pipe._recv = partial(_read_unless_a_worker_died, pipe.fileno(), worker_processes(items))


def _read_unless_a_worker_died(pipe: int, processes: Sequence[BaseProcess], size: int) -> io.BytesIO:
    content = io.BytesIO()
    while missing := size - content.tell():
        if wait([pipe], timeout=1):
            if not content.write(os.read(pipe, missing)):
                raise EOFError
        elif any(process.exitcode for process in processes):
            raise EOFError("a data worker ended before its item had arrived")
    return content

"""Every use of torch's private names, for which it offers no public way. A test fails when one of them goes."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

COMPILER_SETTINGS = {
    "specialize_float": True,  # A layer's epsilon and scale are constants, also where lengths are not.
    "optimize_ddp": False,  # It would cut a block into pieces. DDP overlaps its work between the blocks anyway.
    "recompile_limit": 64,  # transformers wraps all kinds of block in one function, so they share this limit.
    # Each attention layer sets and resets a variable of the package `kernels`. Under gradient checkpointing that
    # would keep the whole block from compiling.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}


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


def count_of_changes(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place. A change through `.data` is not counted."""
    return tensor._version


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply them in place, with a few kernels for all of them."""
    torch._foreach_mul_(tensors, factor)


@contextmanager
def compiler_settings(checkpointing: bool) -> Iterator[None]:
    """The compiler has these settings meanwhile, as far as this version of torch knows them."""
    from torch._dynamo import config
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    known = {name: value for name, value in COMPILER_SETTINGS.items() if hasattr(config, name)}
    # Left to itself, torch 2.11 keeps the outputs of 4-bit layers in spite of gradient checkpointing.
    kept = {"activation_memory_budget": 0.0} if checkpointing else {}
    # With "duck shapes", two lengths that are equal in the first batch would be compiled as always equal.
    with config.patch(known), autograd.patch(kept), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def compile_failures() -> tuple[type[Exception], ...]:
    """What a compiled function raises when it cannot be compiled."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def collectives_entered() -> int:
    """How many exchanges with other ranks this process has begun, in all of its process groups."""
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)

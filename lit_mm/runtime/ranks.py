"""The processes of a distributed run: which one this is, and what they tell each other."""

from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lit_mm.errors import ConfigError

T = TypeVar("T")


def started() -> bool:
    """Whether there is a process group. Without one, this process counts as the only rank."""
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if started() else 0


def world_size() -> int:
    return dist.get_world_size() if started() else 1


def from_each_rank(item: T, *, by_host: bool = True) -> list[T]:
    """The item of every rank, in the order of the ranks. All must call this together.

    It goes from host to host, so that no rank waits for its GPU. With `by_host=False` it goes through the default
    process group, for a user's own loop, whose nodes may not be set up for gloo.
    """
    if world_size() == 1:
        return [item]
    items: list[Any] = [None] * world_size()
    dist.all_gather_object(items, item, group=_host_group(dist.group.WORLD) if by_host else None)
    return items


def largest(number: int) -> int:
    """The largest of all ranks' numbers. All must call this together."""
    if world_size() == 1:
        return number
    value = torch.tensor(number, device="cpu")
    dist.all_reduce(value, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(value)


@cache
def _host_group(world: dist.ProcessGroup) -> Any:
    if dist.get_backend(world) == "gloo":
        return world
    try:
        return dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise ConfigError(
            f"the ranks cannot reach each other through gloo: {' '.join(str(error).split())[:200]}. "
            "Set GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0."
        ) from None

"""What the ranks tell each other between steps. It goes from host to host, so that no rank waits for its GPU."""

from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lit_mm.errors import ConfigError

T = TypeVar("T")


def largest(number: int) -> int:
    """Over all ranks, which must call this together."""
    if not _has_peers():
        return number
    value = torch.tensor(number, device="cpu")
    dist.all_reduce(value, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(value)


def from_each_rank(item: T) -> list[T]:
    """All ranks must call this together."""
    if not _has_peers():
        return [item]
    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, item, group=_host_group(dist.group.WORLD))
    return items


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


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

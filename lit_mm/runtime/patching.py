"""Give a module another `forward` for a while. Its class, its hooks and the names of its weights stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def forward_replaced(module: torch.nn.Module, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """accelerate gives a module a `forward` of its own, which is put back."""
    return attribute_replaced(module, "forward", forward)


@contextmanager
def attribute_replaced(module: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)

"""Change something for a while: a module's `forward`, another attribute, or the environment's variables."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager


def forward_replaced(module: object, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """accelerate gives a module a `forward` of its own, which is put back."""
    return attribute_replaced(module, "forward", forward)


@contextmanager
def attribute_replaced(module: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables of the environment. None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    earlier = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(earlier)

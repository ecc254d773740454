"""One pass through the vision tower for several calls of a model that show the same images."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from lit_mm.families.family import WeightParts
from lit_mm.models.replaced_forward import forward_replaced
from lit_mm.models.towers import outermost


@contextmanager
def one_tower_pass(model: torch.nn.Module, parts: WeightParts) -> Iterator[None]:
    """The model's first call runs the tower. Later calls get its output again, and add their gradients to it.

    A tower or projector that is frozen runs as in evaluation: without dropout, and without updating batch statistics.
    """
    towers = outermost(model, lambda name: parts.of(name) == "vision").values()
    image_parts = outermost(model, lambda name: parts.of(name) in ("vision", "projector")).values()
    frozen = [part for part in image_parts if not any(weight.requires_grad for weight in part.parameters())]
    with ExitStack() as changes:
        changes.enter_context(evaluating(frozen))
        for tower in towers:
            replay = _Replay(tower.forward)
            changes.enter_context(forward_replaced(tower, replay))
            changes.enter_context(model.register_forward_hook(replay.rewind))
        yield


@contextmanager
def evaluating(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Afterwards each module within them has the mode that it had."""
    were_training = [module for root in roots for module in root.modules() if module.training]
    for module in were_training:
        module.training = False
    try:
        yield
    finally:
        for module in were_training:
            module.training = True


class _Replay:
    """One call of a model may call its tower several times, as for images and then for clips."""

    def __init__(self, forward: Callable[..., object]) -> None:
        self._forward = forward
        self._outputs: list[object] = []
        self._next = 0

    def rewind(self, model: torch.nn.Module, arguments: object, output: object) -> None:
        """After each call of the model, and not before: `generate` runs the tower ahead of its first call."""
        self._next = 0

    def __call__(self, *positional: object, **named: object) -> object:
        if self._next == len(self._outputs):
            self._outputs.append(self._forward(*positional, **named))
        output = self._outputs[self._next]
        self._next += 1
        # Models put the projector's result into the fields of the tower's output.
        return output if isinstance(output, torch.Tensor) else copy.copy(output)

"""The fast way through a transformers model: flat rows and compiled blocks. Its classes and weights do not change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lit_mm.errors import brief, warn
from lit_mm.families.architecture import why_state_leaks
from lit_mm.families.family import Family
from lit_mm.families.qwen_patches import Patches
from lit_mm.models.adapters import adapted_layers
from lit_mm.models.towers import outermost
from lit_mm.models.varlen import attending_by_boundaries
from lit_mm.runtime.patching import attribute_replaced, forward_replaced
from lit_mm.runtime.torch_private import compile_failures, compiler_settings
from lit_mm.runtime.transformers_private import (
    qwen_deep_features_by_index,
    qwen_patches_as_a_product,
    qwen_with_a_flat_tower,
    unrecorded,
)

PASSES_TO_RECORD = 2
"""The first pass over a new shape warms up, and the second is recorded as a CUDA graph."""


def repeated_blocks(part: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers of a tower or a language model."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


class Compiler:
    """Compiles functions whole, at their first call. A kind that does not compile is named once, and runs as it is.

    Blocks of one kind share their code, which serves every length.
    """

    backend: str | Callable[..., Any] = "inductor"

    def __init__(self) -> None:
        self.failed: set[str] = set()

    def function(self, plain: Callable[..., Any], kind: str, graphs: bool = False) -> Callable[..., Any]:
        """With `graphs`, a GPU records the kernels for each shape of the inputs, and replays them in one call."""
        failures = compile_failures()
        mode = "reduce-overhead" if graphs else None
        compiled = torch.compile(plain, fullgraph=True, dynamic=True, backend=self.backend, mode=mode)

        def call(*positional: Any, **named: Any) -> Any:
            if kind not in self.failed:
                try:
                    return compiled(*positional, **named)
                except failures as error:
                    self.failed.add(kind)
                    warn(f"{kind} runs uncompiled, as compiling it fails with {brief(error)}.")
            return plain(*positional, **named)

        return call

    def block(self, block: torch.nn.Module, plain: Callable[..., Any], graphs: bool = False) -> Callable[..., Any]:
        """What is to stand in for `plain`, the block's `forward`."""
        kind = " ".join(filter(None, (type(block).__name__, getattr(block, "block_type", None))))
        forward = self.function(plain, kind, graphs)
        trains = any(weight.requires_grad for weight in block.parameters())

        def call(states: Tensor, *positional: Any, **named: Any) -> Any:
            # The first block would else be compiled apart from the others, whose inputs ask for gradients.
            if trains and torch.is_grad_enabled() and not states.requires_grad:
                states = states.detach().requires_grad_()
            return forward(states, *positional, **named)

        return call


def why_not_flat(model: Any, family: Family) -> str | None:
    """Why the samples of a batch cannot lie in one row, with nothing but their boundaries between them."""
    if family.layout.needs_masks:
        return "the model's attention needs masks"
    if reason := family.cannot_pack or (family.video and family.video.cannot_pack):
        return reason.rstrip(".")
    if family.packing_is_proven:
        return None
    if reason := why_state_leaks(model.config):
        return reason.rstrip(".")
    return None if model.get_decoder().is_backend_compatible() else "the model's attention cannot be exchanged"


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.float(), targets, reduction="none")


class FastPath:
    """Changes a model for the time of a `with` block. `SampleLosses` then finds it as `model.fast_path`."""

    def __init__(
        self,
        model: Any,
        family: Family | None,
        *,
        varlen: bool = False,
        compiler: Compiler | None = None,
        graphs_up_to: int | None = None,
        in_tower: bool = True,
    ) -> None:
        """Without options, or for a model of no `family`, only the adapters' needless casts go.

        Args:
            varlen: Make one row of a batch's samples, and one of its images, each where the model can take it.
            compiler: For the blocks and the loss.
            graphs_up_to: Turns on CUDA graphs for the language model's blocks. It is the most tokens of a sample.
            in_tower: False leaves the vision tower as it is.
        """
        self.compiler, self.graphs_up_to = compiler, graphs_up_to
        self.flat = varlen and family is not None and not why_not_flat(model, family)
        self.flat_tower = varlen and in_tower and family is not None and isinstance(family.layout, Patches)
        self.token_losses = compiler.function(token_losses, "the loss") if compiler else token_losses
        self._model, self._language, self._adapters = model, model.get_decoder(), adapted_layers(model).values()
        towers = outermost(model, lambda name: family.weight_parts.of(name) == "vision") if family else {}
        self._towers: list[Any] = list(towers.values()) if in_tower else []
        self._forwards: dict[torch.nn.Module, Callable[..., Any]] = {}
        if compiler:
            for block in (block for tower in self._towers for block in repeated_blocks(tower)):
                self._forwards[block] = compiler.block(block, unrecorded(block.forward))
            for block in repeated_blocks(self._language):
                self._forwards[block] = compiler.block(block, block.forward, graphs=bool(graphs_up_to))
        self._checkpointing = any(vars(block).get("gradient_checkpointing") for block in self._forwards)
        recorded = repeated_blocks(self._language) if graphs_up_to else ()
        self._weights_in_graphs = [weight for block in recorded for weight in block.parameters()]

    @property
    def uses(self) -> str:
        """In words. It is empty for the plain path."""
        used = {
            "flat rows" if self.flat else "flat images": self.flat or self.flat_tower,
            "compiled blocks": self.compiler,
            "CUDA graphs": self.graphs_up_to,
        }
        return ", ".join(name for name, is_used in used.items() if is_used)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The changes that also suit generation. Under autocast only, if the frozen weights have 16 bits."""
        with ExitStack() as changes:
            for layer in self._adapters:  # peft would cast each input to float32, and autocast would cast it back.
                changes.enter_context(attribute_replaced(layer, "cast_input_dtype_enabled", False))
            for tower in self._towers if self.flat_tower else ():
                changes.enter_context(attending_by_boundaries(tower.config))
                changes.enter_context(qwen_patches_as_a_product(tower))
            yield

    def forward_pass(self) -> AbstractContextManager[None]:
        """For all that a training batch computes before its backward pass."""
        if self.graphs_up_to:
            torch.compiler.cudagraph_mark_step_begin()
        return self._training()

    def backward_pass(self, accumulating: bool = False) -> AbstractContextManager[None]:
        """Gradient checkpointing runs the blocks again in it."""
        # The next batch overwrites a gradient that a graph has made, so a sum needs memory of its own.
        for weight in self._weights_in_graphs if accumulating else ():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return self._training()

    @contextmanager
    def _training(self) -> Iterator[None]:
        with self.evaluating(), attribute_replaced(self._model, "fast_path", self), ExitStack() as changes:
            if self.flat:
                changes.enter_context(attending_by_boundaries(self._language.config))
                changes.enter_context(qwen_deep_features_by_index(self._language))
            if self.flat_tower:
                changes.enter_context(qwen_with_a_flat_tower(self._model.base_model, self._language))
            if self.compiler:
                changes.enter_context(compiler_settings(self._checkpointing))
            for block, forward in self._forwards.items():
                changes.enter_context(forward_replaced(block, forward))
            yield

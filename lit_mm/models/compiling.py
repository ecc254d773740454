"""`torch.compile` for a model's repeated blocks. Blocks of one kind share their code, which serves every length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_mm.errors import brief, warn

PASSES_TO_RECORD = 2
"""The first pass over a new shape warms up, and the second is recorded as a CUDA graph."""
_SETTINGS = {
    "specialize_float": True,  # A layer's epsilon and scale are constants, also where lengths are not.
    "optimize_ddp": False,  # It would cut a block into pieces. DDP overlaps its work between the blocks anyway.
    "recompile_limit": 64,  # transformers wraps all kinds of block in one function, so they share this limit.
    # Each attention layer sets and resets a variable of the package `kernels`. Under gradient checkpointing that
    # would keep the whole block from compiling.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}


@contextmanager
def compiler_settings(checkpointing: bool) -> Iterator[None]:
    from torch._dynamo import config
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    # Left to itself, torch 2.11 keeps the outputs of 4-bit layers in spite of gradient checkpointing.
    kept = {"activation_memory_budget": 0.0} if checkpointing else {}
    # With "duck shapes", two lengths that are equal in the first batch would be compiled as always equal.
    with config.patch(known), autograd.patch(kept), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def repeated_blocks(part: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers of a tower or a language model."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


def unrecorded(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Turn off the hooks within a block by which transformers can record its attention weights.

    LLaVA's tower gets them when it is asked for its hidden states, and torch 2.11 cannot compile them.
    """
    from transformers.utils.output_capturing import _active_collector

    def call(*positional: Any, **named: Any) -> Any:
        earlier = _active_collector.set(None)
        output = forward(*positional, **named)
        _active_collector.reset(earlier)
        return output

    return call


class Compiler:
    """Compiles functions whole, at their first call. A kind that does not compile is named once, and runs as it is."""

    backend: str | Callable[..., Any] = "inductor"

    def __init__(self) -> None:
        self.failed: set[str] = set()

    def function(self, plain: Callable[..., Any], kind: str, graphs: bool = False) -> Callable[..., Any]:
        """With `graphs`, a GPU records the kernels for each shape of the inputs, and replays them in one call."""
        from torch._dynamo import exc

        failures = exc.TorchDynamoException, exc.FailOnRecompileLimitHit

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

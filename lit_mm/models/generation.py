"""Generate greedily unless the user says otherwise. A model's own repetition penalty would bend coordinates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lit_mm.models.adapters import unwrapped
from lit_mm.runtime.patching import attribute_replaced

_FACTORS = ("temperature", "repetition_penalty")
"""transformers refuses a whole number for these."""
_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "cache_implementation")
"""What is taken from the model's own generation config. None of it changes which token is likeliest."""


def generating_module(model: Any) -> Any:
    """The module whose `generate` runs. It passes by the wrappers of peft and of torch.compile."""
    owner = unwrapped(model)
    return getattr(owner.generate, "__self__", owner)


def greedy_config(own: Any) -> Any:
    """A model's generation config without its sampling, beams, penalties and limits."""
    return type(own)(**{name: getattr(own, name, None) for name in _KEPT}, use_cache=True)


def generated(model: Any, **arguments: Any) -> torch.Tensor:
    """`model.generate(**arguments)`, without the sampling, beams and penalties that the model's config asks for.

    Unless there are beams, the model stops running a row that has reached one of the given end tokens.
    """
    owner = unwrapped(model)
    own, text_config = owner.generation_config, getattr(getattr(owner, "config", None), "text_config", None)
    has_router_loss = getattr(text_config, "output_router_logits", False)
    arguments |= {name: float(arguments[name]) for name in _FACTORS if name in arguments}
    end_ids = arguments.get("eos_token_id") if arguments.get("num_beams", 1) == 1 else None
    # A config that is passed to `generate` would have its gaps filled from the model's.
    owner.generation_config = greedy_config(own)
    try:
        with (
            finished_rows_leave(generating_module(model), end_ids) if end_ids else nullcontext(),
            # transformers would compute a router's loss at each step, and fail as the mask is longer than the step.
            attribute_replaced(text_config, "output_router_logits", False) if has_router_loss else nullcontext(),
        ):
            return model.generate(**arguments)
    finally:
        owner.generation_config = own


_LEAVING_TOGETHER = 1 / 8
"""Rows leave once this share of those that run has ended, as each departure copies the cache."""


@contextmanager
def finished_rows_leave(model: torch.nn.Module, end_ids: int | Sequence[int]) -> Iterator[None]:
    """For one call of `generate` without beams, which still sees all rows: only the model's `forward` gets fewer.

    A row that has left gets another's logits, and `generate` writes padding for it whatever they are.
    """
    rows = _RunningRows(torch.as_tensor(end_ids))
    with (
        model.register_forward_pre_hook(rows.before_forward, with_kwargs=True, prepend=True),
        model.register_forward_hook(rows.after_forward, prepend=True),
    ):
        yield


class _RunningRows:
    def __init__(self, end_ids: Tensor) -> None:
        self._end_ids = end_ids
        self._ended: Tensor | None = None
        """Of each of the batch's rows. None until the prompts are read."""
        self._running = self._places = torch.empty(0)
        """The rows that the cache holds, and the place among them of each of the batch's rows."""

    def before_forward(self, model: object, positional: tuple, named: dict[str, Any]) -> tuple[tuple, dict] | None:
        if (cache := _cache_to_shrink(named)) is None:
            return None
        latest = named["input_ids"][:, -1]
        if self._ended is None:  # A prompt may close with an end token.
            self._ended, self._end_ids = torch.zeros_like(latest, dtype=torch.bool), self._end_ids.to(latest.device)
            self._running = self._places = torch.arange(len(latest), device=latest.device)
            return None
        self._ended |= (latest[:, None] == self._end_ids).any(dim=1)
        staying = (~self._ended[self._running]).nonzero()[:, 0]
        # With none left, a rank of a sharded model still runs until the others have finished.
        if 0 < len(staying) <= (1 - _LEAVING_TOGETHER) * len(self._running):
            cache.reorder_cache(staying)
            self._running = self._running[staying]
            self._places = torch.zeros_like(self._places)
            self._places[self._running] = torch.arange(len(staying), device=staying.device)
        return (positional, self._of_running_rows(named)) if self._some_have_left else None

    def after_forward(self, model: object, positional: object, output: Any) -> None:
        if self._some_have_left:
            output.logits = output.logits[self._places.to(output.logits.device)]

    @property
    def _some_have_left(self) -> bool:
        return len(self._running) < len(self._places)

    def _of_running_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """An input that has an item per image may be cut too, as no model reads those after the prompt."""
        kept = dict(inputs)
        for name, value in inputs.items():
            if type(value) is dict:  # A mask for each kind of layer.
                kept[name] = self._of_running_rows(value)
            elif isinstance(value, Tensor) and value.ndim:
                axis = 1 if name == "position_ids" and value.ndim == 3 else 0  # Qwen's are (4, rows, length).
                if value.shape[axis] == len(self._places):
                    kept[name] = value.index_select(axis, self._running.to(value.device))
        return kept


def _cache_to_shrink(inputs: dict[str, Any]) -> Any:
    """None for a cache of fixed size, and for a model that is not told its positions: it may keep its own per row."""
    from transformers import DynamicCache

    if inputs.get("input_ids") is None or inputs.get("position_ids") is None:
        return None
    return next((value for value in inputs.values() if isinstance(value, DynamicCache)), None)

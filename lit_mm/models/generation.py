"""Generate greedily unless the user says otherwise. A model's own repetition penalty would bend coordinates."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from lit_mm.errors import ConfigError, check_choice, check_count, check_flag, check_positive, check_share
from lit_mm.models.finished_rows import finished_rows_leave
from lit_mm.models.lora import unwrapped


def _check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConfigError(f"{name} must be a number, not {value!r}.")


_CHECKS: dict[str, Callable[[str, object], None]] = {
    "do_sample": check_flag,
    "temperature": check_positive,
    "top_k": partial(check_count, least=0),
    "top_p": check_share,
    "min_p": check_share,
    "num_beams": check_count,
    "length_penalty": _check_number,
    "repetition_penalty": check_positive,
    "no_repeat_ngram_size": partial(check_count, least=0),
    "min_new_tokens": partial(check_count, least=0),
}
"""The options of transformers' `generate` that a user may set."""
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_FACTORS = ("temperature", "repetition_penalty")
"""transformers refuses a whole number for these."""
_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "cache_implementation")
"""What is taken from the model's own generation config. None of it changes which token is likeliest."""


def check_generation(options: object) -> None:
    """Refuse a user's options that are unknown, out of range or without effect."""
    if not isinstance(options, Mapping):
        raise ConfigError(f"generation must map options to values, as in {{num_beams: 3}}, not {options!r}.")
    for name, value in options.items():
        check_choice("generation option", name, _CHECKS)
        _CHECKS[name](f"generation.{name}", value)
        if name in _OF_SAMPLING and not options.get("do_sample"):
            raise ConfigError(f"generation.{name} has no effect on greedy decoding. Also set do_sample to true.")
    if "length_penalty" in options and options.get("num_beams", 1) == 1:
        raise ConfigError("generation.length_penalty has no effect on one beam. Also set num_beams.")


def generating_module(model: Any) -> Any:
    """The module whose `generate` runs. It passes by the wrappers of peft and of torch.compile."""
    owner = unwrapped(model)
    return getattr(owner.generate, "__self__", owner)


def generated(model: Any, **arguments: Any) -> torch.Tensor:
    """`model.generate(**arguments)`, without the sampling, beams and penalties that the model's config asks for.

    Unless there are beams, the model stops running a row that has reached one of the given end tokens.
    """
    owner = unwrapped(model)
    own = owner.generation_config
    arguments |= {name: float(arguments[name]) for name in _FACTORS if name in arguments}
    end_ids = arguments.get("eos_token_id") if arguments.get("num_beams", 1) == 1 else None
    # A config that is passed to `generate` would have its gaps filled from the model's.
    owner.generation_config = type(own)(**{name: getattr(own, name, None) for name in _KEPT}, use_cache=True)
    try:
        with finished_rows_leave(generating_module(model), end_ids) if end_ids else nullcontext():
            return model.generate(**arguments)
    finally:
        owner.generation_config = own

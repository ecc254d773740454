"""A trained model and its language, from a checkpoint alone."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lit_mm.errors import ConfigError, LitMMWarning, located
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import FAMILIES, family_of
from lit_mm.models.detector import Detector
from lit_mm.models.recipes import RECIPES, Recipe, fit_vocabulary, opened, processor_of, recipe_of
from lit_mm.models.varlen import keep_attention_off_cudnn
from lit_mm.models.weight_types import hold_weights
from lit_mm.text.codecs import CODECS
from lit_mm.training.checkpoint.bases import at_stored_base, base_dtype, naming_keys
from lit_mm.training.checkpoint.record import Checkpoint, Lesson, check_named_class
from lit_mm.training.checkpoint.stored_weights import load_weights

_ATTENTION_EVERYWHERE = ("eager", "sdpa")
"""Any other kind, such as FlashAttention, computes the same with a kernel that this machine may lack."""
_KEEP_ALL = "To keep all of it, export with --dtype float32."


@dataclass(frozen=True)
class Restored:
    model: Any
    chat_format: ChatFormat
    recipe: Recipe
    data: Mapping[str, Any]
    """The run's data settings."""
    lessons: Mapping[str, Lesson]
    """By train entry."""


def restore(
    checkpoint: Checkpoint | str | Path, trust: bool = False, base: Sequence[str] = (), dtype: torch.dtype | None = None
) -> Restored:
    """Build the trained model. `base` names where its base is now.

    With a `dtype`, the model is all in its weights: adapters are merged in. By default it is in the run's
    `model.dtype`, and adapters stay beside weights of 16 bits, which would round them.
    """
    checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.open(checkpoint)
    keep_attention_off_cudnn()
    with located(checkpoint.path):
        restored = untrained(checkpoint, trust, base)
        hold_weights(restored.model.requires_grad_(False), dtype or getattr(torch, checkpoint.model["dtype"]))
        load_weights(restored.model, checkpoint, merge=dtype is not None, fix=_KEEP_ALL)
    return restored


def restore_faithfully(checkpoint: Checkpoint, trust: bool, base: Sequence[str]) -> Restored:
    """With the adapters merged in: in the type of the base's files if that keeps what was learnt, else in float32."""
    with located(checkpoint.path):
        restored = untrained(checkpoint, trust, base)
        hold_weights(restored.model.requires_grad_(False), base_dtype(checkpoint))
        if not load_weights(restored.model, checkpoint, fix=None):
            return restored
    del restored  # Both models need not fit in memory.
    return restore(checkpoint, trust, base, torch.float32)


def restore_detector(checkpoint: Checkpoint, base: Sequence[str] = ()) -> tuple[Detector, Any]:
    """The recipe and the trained model."""
    with located(checkpoint.path):
        settings = at_stored_base(_with_base(checkpoint.model, base), checkpoint, "--base ")
        recipe = Detector(settings["name"], settings.get("size"))
        model = recipe.build(checkpoint.classes).requires_grad_(False).eval()
        load_weights(model, checkpoint)
    return recipe, model


def untrained(checkpoint: Checkpoint, trust: bool, base: Sequence[str]) -> Restored:
    """As `restore`, but the model has its base's weights, mapped and in the types of their files."""
    model, data = checkpoint.model, checkpoint.data
    if checkpoint.classes:
        raise ConfigError("it holds a detector, which writes no text. For its boxes, use it as `ckpt` in mode=predict.")
    for named, ours in ((model["kind"], RECIPES), (data["codec"], CODECS), (data["family"], FAMILIES)):
        check_named_class(named, ours, trust, "--trust")
    if model.get("attention") not in (None, *_ATTENTION_EVERYWHERE):
        model = {**model, "attention": None}
    recipe = recipe_of(at_stored_base(_with_base(model, base), checkpoint, "--base "))[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)  # Of added tokens, which the next line makes room for.
        family = family_of(data["processor"] or processor_of(recipe), choice=data["family"])
        chat_format = ChatFormat(family, data["template"], data["codec"], data["own_prompts"])
    built = fit_vocabulary(opened(recipe), chat_format.tokenizer).eval()
    return Restored(built, chat_format, recipe, data, checkpoint.lessons)


def _with_base(model: Mapping[str, Any], base: Sequence[str]) -> Mapping[str, Any]:
    keys = naming_keys(model)
    if base and not keys:
        raise ConfigError("its model has no named base. Leave out --base.")
    if base and len(base) != len(keys):
        raise ConfigError(
            f"give --base once for each of {' and '.join(f'model.{key}' for key in keys)}, in that order."
        )
    return {**model, **dict(zip(keys, base, strict=False))}

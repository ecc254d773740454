"""A trained model and its language, from a checkpoint alone."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from lit_mm import components
from lit_mm.encoding.language import Language
from lit_mm.errors import ConfigError, LitMMWarning, located
from lit_mm.families.choosing import family_of
from lit_mm.models.checkpoints import read_checkpoint
from lit_mm.models.recipes import RECIPES, Recipe, fit_vocabulary
from lit_mm.models.tuning import Tuning
from lit_mm.text.codecs import CODECS

TUNING_KEYS = [item.name for item in fields(Tuning)]


def recipe_of(settings: Mapping[str, Any]) -> tuple[Recipe, Tuning]:
    """From the `model` part of a run's config."""
    values = dict(settings)
    kind = values.pop("kind")
    with located("model"):
        tuning = components.construct(
            Tuning, {key: values.pop(key) for key in TUNING_KEYS if key in values}, "model", {}
        )
        return components.construct(
            components.factory_of(kind, RECIPES, "model kind"), values, f"{kind} model", {}
        ), tuning


def load_weights(model: Any, checkpoint: Mapping[str, Any]) -> Any:
    """The checkpoint's weights in a model as its recipe builds it. Adapters are merged in."""
    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    adapters = recipe_of(checkpoint["lit_mm"]["model"])[1].add_lora(model)
    model.load_state_dict({name.removeprefix("model."): value for name, value in checkpoint["state_dict"].items()})
    if adapters is not None:
        model = adapters.merge_and_unload()
        vars(model).pop("peft_config", None)
    for name, weight in model.named_parameters():
        weight.requires_grad_(trainable[name])
    return model


@dataclass(frozen=True)
class Restored:
    model: Any
    language: Language
    recipe: Recipe
    data: Mapping[str, Any]
    """The run's data settings."""


def restore(path: str | Path, trust: bool = False) -> Restored:
    checkpoint = read_checkpoint(path)
    model, data = checkpoint["lit_mm"]["model"], checkpoint["lit_mm"]["data"]
    for name, known in ((model["kind"], RECIPES), (components.name_of(data["codec"]), CODECS)):
        if name not in known and not trust:
            raise ConfigError(
                f"{path} names the class {name!r}, which would be imported. If you trust it, pass --trust."
            )
    recipe = recipe_of(model)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)  # Of added tokens, which the next line makes room for.
        language = Language(family_of(data.get("processor") or recipe.processor), data["template"], data["codec"])
    return Restored(
        load_weights(fit_vocabulary(recipe.build(), language.tokenizer), checkpoint).eval(), language, recipe, data
    )

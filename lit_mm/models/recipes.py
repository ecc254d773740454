"""Recipes give a model's processor cheaply, so that the data can be checked before any weights load."""

import inspect
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Protocol

import torch

from lit_mm.errors import ConfigError, located
from lit_mm.families.model_inputs import ComposedInputs, PretrainedInputs, TinyInputs
from lit_mm.families.processors import input_side
from lit_mm.families.registry import WithConfig
from lit_mm.models.detector import Detector
from lit_mm.models.loading import load_model, skeleton_of
from lit_mm.models.options import TUNING_KEYS
from lit_mm.models.tuning import Tuning, idle_weights
from lit_mm.models.weight_types import release_pages
from lit_mm.runtime import components
from lit_mm.runtime.transformers_private import built_in_float32


class Recipe(Protocol):
    @property
    def processor(self) -> Any:
        """What the DataModule takes as `processor`."""

    def build(self) -> Any:
        """The transformers model, in float32. See `opened` for a way to load a big one."""


@dataclass
class Tiny(TinyInputs):
    """A small LLaVA with random weights, and a tokenizer that needs no download."""

    width: int = 64
    """The hidden size of the vision tower and of the language model."""
    vision_layers: int = 1
    """The depth of the vision tower."""
    language_layers: int = 2
    """The depth of the language model."""
    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""

    def build(self) -> Any:
        from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

        tokenizer = self.processor.tokenizer
        shape = {"hidden_size": self.width, "intermediate_size": 2 * self.width, "num_attention_heads": 4}
        vision = CLIPVisionConfig(
            image_size=self.image_size, patch_size=self.patch_size, num_hidden_layers=self.vision_layers, **shape
        )
        text = LlamaConfig(
            vocab_size=len(tokenizer),
            num_hidden_layers=self.language_layers,
            max_position_embeddings=4096,
            initializer_range=self.width**-0.5,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            **shape,
        )
        config = LlavaConfig(
            vision_config=vision,
            text_config=text,
            image_token_index=tokenizer.convert_tokens_to_ids(self.processor.image_token),
            image_seq_length=self.processor.tokens_per_tile,
            vision_feature_layer=-1,
        )
        model = LlavaForConditionalGeneration(config)
        if self.attention:
            model.set_attn_implementation({"text_config": self.attention})
        return _without_idle_weights(model, self.image_size)


@dataclass
class Pretrained(PretrainedInputs):
    """A vision-language checkpoint that `AutoModelForImageTextToText` loads, as under `model=hf` or `model=smolvlm`."""

    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""

    def build(self, mapped: bool = False) -> Any:
        model = load_model("AutoModelForImageTextToText", self.name, mapped, **_for_text(self.attention))
        if model.config.model_type == "llava":
            with suppress(ConfigError):  # Pixtral's input is no square.
                return _without_idle_weights(model, input_side(self.processor.image_processor), mapped)
        return model


@dataclass
class Composed(ComposedInputs):
    """A vision transformer and a causal language model, joined by a new two-layer projector as in LLaVA."""

    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""

    def build(self, mapped: bool = False) -> Any:
        from transformers import LlavaForConditionalGeneration

        spec = self.processor
        tower = load_model("AutoModel", self.vision, mapped, config=self.vision_config)
        language = load_model("AutoModelForCausalLM", self.language, mapped, attn_implementation=self.attention)
        config = self.joined_config(tower.config, language.config)
        with torch.device("meta"):
            model = built_in_float32(LlavaForConditionalGeneration, config, **_for_text(self.attention))
        model.model.vision_tower, model.model.language_model = tower, language.base_model
        model.lm_head = language.get_output_embeddings()
        model.model.multi_modal_projector = type(model.model.multi_modal_projector)(config)
        lacking = {id(part.state_dict(keep_vars=True)[name]) for part in (tower, language) for name in part.new_weights}
        model.new_weights = {name for name, weight in model.named_parameters() if id(weight) in lacking}
        return _without_idle_weights(fit_vocabulary(model, spec.tokenizer), spec.image_size, mapped)


def opened(recipe: Recipe) -> Any:
    """The model with its weights mapped, in the types that they are stored in, if its `build` takes `mapped`."""
    build: Any = recipe.build
    return build(mapped=True) if "mapped" in inspect.signature(build).parameters else build()


def _for_text(attention: str | None) -> dict[str, Any]:
    """LLaVA passes a packed row's lengths on to its vision tower, which FlashAttention there would take for its own."""
    return {"attn_implementation": {"text_config": attention}} if attention else {}


def _is_worth_reading(record: logging.LogRecord) -> bool:
    """The notice on how added tokens start out names an argument of ours, and is untrue once a checkpoint is loaded."""
    return "mean_resizing" not in record.getMessage()


def fit_vocabulary(model: Any, tokenizer: Any) -> Any:
    """Make room for tokens that were added for the image or for boxes."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        pretrained = bool(model.config.name_or_path or model.config.get_text_config().name_or_path)
        for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            stored = weight.data
            weight.data = stored.float()  # In 16 bits the new rows would all round to the same values.
            release_pages(stored)
        logging.getLogger("transformers.modeling_utils").addFilter(_is_worth_reading)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=pretrained)
        model.has_new_tokens = True
    return model


def _without_idle_weights(model: Any, side: int, mapped: bool = False) -> Any:
    """Freeze what LLaVA never runs, such as the tower's last layer and norm: DDP would wait for their gradients."""
    # Running a mapped model itself would read its weights.
    tried = skeleton_of(model, attn_implementation="eager").to("meta") if mapped else model
    tile = torch.ones(1, 3, side, side, device=tried.device)
    for name in idle_weights(tried.model.vision_tower, lambda: tried.get_image_features(tile).pooler_output[0]):
        model.model.vision_tower.get_parameter(name).requires_grad_(False)
    return model


RECIPES = {"tiny": Tiny, "pretrained": Pretrained, "composed": Composed, "detector": Detector}
_PRESETS = {"model=tiny": Tiny, "model=hf": Pretrained, "model=composed": Composed, "model=detector": Detector}
_OF_LANGUAGE_MODELS = ("lora_rank", "feature_cache_gb", "compile")


def processor_of(recipe: Recipe) -> WithConfig:
    """What the DataModule takes as `processor`. A recipe's `config` is optional."""
    return WithConfig(recipe.processor, getattr(recipe, "config", None))


def recipe_of(settings: Mapping[str, Any]) -> tuple[Recipe, Tuning]:
    """From the `model` part of a run's config."""
    values = dict(settings)
    kind = values.pop("kind")
    with located("model"):
        tuning = components.construct(
            Tuning, {key: values.pop(key) for key in TUNING_KEYS if key in values}, "model", {}
        )
        factory = components.factory_of(kind, RECIPES, "model kind")
        for key in _OF_LANGUAGE_MODELS if factory is Detector else ():
            if getattr(tuning, key):
                raise ConfigError(f"a detector has no `{key}`. Remove it.")
        # These two turn flat rows on and off in any model, which is built with its own attention all the same.
        attention = values.get("attention")
        if attention == "varlen" or (attention == "sdpa" and "attention" not in inspect.signature(factory).parameters):
            del values["attention"]
        for key in values if factory in RECIPES.values() else ():
            owners = {preset: own for preset, own in _PRESETS.items() if key in (item.name for item in fields(own))}
            if owners and factory not in owners.values():
                raise ConfigError(f"the {kind} model has no option {key!r}. Use {' or '.join(owners)}, or remove it.")
        return components.construct(factory, values, f"{kind} model", {}), tuning

"""Recipes give a model's processor cheaply, so that the data can be checked before any weights load."""

import inspect
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol

import torch

from lit_mm.errors import ConfigError, located
from lit_mm.families.processors import config_beside, input_side, layout_values, load
from lit_mm.families.registry import WithConfig
from lit_mm.families.spec import ModelSpec, tiny_spec
from lit_mm.families.tile_size import with_tile_size
from lit_mm.families.tiny import IMAGE_SIZE, PATCH_SIZE
from lit_mm.models.opening import load_model, skeleton_of
from lit_mm.models.options import TUNING_KEYS
from lit_mm.models.pages import release_pages
from lit_mm.models.tuning import Tuning
from lit_mm.runtime import components


class Recipe(Protocol):
    @property
    def processor(self) -> Any:
        """What the DataModule takes as `processor`."""

    def build(self) -> Any:
        """The transformers model, in float32. See `opened` for a way to load a big one."""


@dataclass
class Tiny:
    """A small LLaVA with random weights, and a tokenizer that needs no download."""

    image_size: int = IMAGE_SIZE
    """The side of a tile, in pixels."""
    patch_size: int = PATCH_SIZE
    """The side, in pixels, of the square that becomes one token."""
    width: int = 64
    """The hidden size of the vision tower and of the language model."""
    vision_layers: int = 1
    """The depth of the vision tower."""
    language_layers: int = 2
    """The depth of the language model."""
    fit: str = "pad"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    thumbnail: bool = True
    """Add the whole image as a last tile when there are several."""
    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""

    @cached_property
    def processor(self) -> ModelSpec:
        return tiny_spec(self.image_size, self.patch_size, fit=self.fit, thumbnail=self.thumbnail)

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
class Pretrained:
    """A vision-language checkpoint that `AutoModelForImageTextToText` loads, as under `model=hf` or `model=smolvlm`."""

    name: str
    """The model's name on the Hub, or its folder."""
    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""
    tile_size: int | None = None
    """For SmolVLM and Idefics3: a smaller side for each tile, in pixels."""

    @cached_property
    def processor(self) -> Any:
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        config = config_beside(self.name)
        if config is not None and type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ConfigError(
                f"{self.name} is a {config.model_type} model, which makes no text of images. "
                "To join a language model to a vision model, use model=composed."
            )
        return with_tile_size(load("AutoProcessor", self.name), config, self.tile_size)

    @cached_property
    def config(self) -> Any:
        return load("AutoConfig", self.name)

    def build(self, mapped: bool = False) -> Any:
        model = load_model("AutoModelForImageTextToText", self.name, mapped, **_for_text(self.attention))
        if model.config.model_type == "llava":
            with suppress(ConfigError):  # Pixtral's input is no square.
                return _without_idle_weights(model, input_side(self.processor.image_processor), mapped)
        return model


@dataclass
class Composed:
    """A vision transformer and a causal language model, joined by a new two-layer projector as in LLaVA."""

    vision: str
    """The vision model's name on the Hub, or its folder."""
    language: str
    """The language model's name on the Hub, or its folder."""
    image_size: int | None = None
    """The side of a tile, in pixels. Default: the size that the vision model's processor gives."""
    feature_layer: int = -2
    """The vision model's layer whose output goes to the projector. -1 is the last."""
    fit: str = "pad"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    thumbnail: bool = True
    """Add the whole image as a last tile when there are several."""
    attention: str | None = None
    """`varlen` trains on flat rows, and is the default on a GPU. Else the language model's `attn_implementation`."""

    @cached_property
    def _vision_config(self) -> Any:
        config = load("AutoConfig", self.vision)
        return getattr(config, "vision_config", None) or config

    @cached_property
    def processor(self) -> ModelSpec:
        from transformers import AutoModel

        images = load("AutoImageProcessor", self.vision)
        side, (mean, std) = self.image_size or input_side(images), layout_values(images)
        with torch.device("meta"):  # Counts the tokens of a tile without weights or work.
            tower = AutoModel.from_config(self._vision_config, attn_implementation="eager").eval()
            features = tower(torch.zeros(1, 3, side, side), output_hidden_states=True).hidden_states[self.feature_layer]
        if features.ndim != 3:
            raise ConfigError(
                f"{self.vision} gives feature maps, not a sequence of tokens. Choose a vision transformer."
            )
        self._drops_first = math.isqrt(features.shape[1]) ** 2 != features.shape[1]
        tokens = features.shape[1] - self._drops_first
        return ModelSpec(
            self.language, None, side, mean, std, tokens_per_tile=tokens, thumbnail=self.thumbnail, fit=self.fit
        )

    @cached_property
    def config(self) -> Any:
        return self._joined(self._vision_config, load("AutoConfig", self.language))

    def _joined(self, vision: Any, language: Any) -> Any:
        from transformers import LlavaConfig

        spec = self.processor
        return LlavaConfig(
            vision_config=vision,
            text_config=language,
            image_token_index=spec.tokenizer.convert_tokens_to_ids(spec.image_token),
            image_seq_length=spec.tokens_per_tile,
            vision_feature_layer=self.feature_layer,
            vision_feature_select_strategy="default" if self._drops_first else "full",
        )

    def build(self, mapped: bool = False) -> Any:
        from transformers import LlavaForConditionalGeneration

        spec = self.processor
        tower = load_model("AutoModel", self.vision, mapped, config=self._vision_config)
        language = load_model("AutoModelForCausalLM", self.language, mapped, attn_implementation=self.attention)
        config = self._joined(tower.config, language.config)
        with torch.device("meta"):
            model = LlavaForConditionalGeneration._from_config(config, dtype=torch.float32, **_for_text(self.attention))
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
    tried = model
    if mapped:  # Running the model itself would read its weights.
        tried = skeleton_of(model, attn_implementation="eager").to("meta")
    weights = {name: weight for name, weight in tried.model.vision_tower.named_parameters() if weight.requires_grad}
    with torch.enable_grad():
        features = tried.get_image_features(torch.ones(1, 3, side, side, device=tried.device)).pooler_output[0]
        gradients = torch.autograd.grad(features.sum(), list(weights.values()), allow_unused=True)
    for name, gradient in zip(weights, gradients, strict=True):
        model.model.vision_tower.get_parameter(name).requires_grad_(gradient is not None)
    return model


RECIPES = {"tiny": Tiny, "pretrained": Pretrained, "composed": Composed}
_PRESETS = {"model=tiny": Tiny, "model=hf": Pretrained, "model=composed": Composed}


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
        # These two turn flat rows on and off in any model, which is built with its own attention all the same.
        attention = values.get("attention")
        if attention == "varlen" or (attention == "sdpa" and "attention" not in inspect.signature(factory).parameters):
            del values["attention"]
        for key in values if factory in RECIPES.values() else ():
            owners = {preset: own for preset, own in _PRESETS.items() if key in (item.name for item in fields(own))}
            if owners and factory not in owners.values():
                raise ConfigError(f"the {kind} model has no option {key!r}. Use {' or '.join(owners)}, or remove it.")
        return components.construct(factory, values, f"{kind} model", {}), tuning

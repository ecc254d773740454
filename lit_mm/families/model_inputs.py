"""What the data needs of each kind of model: its processor and config, which cost no weights.

The recipes in `models/recipes.py` add the model itself.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from lit_mm.errors import ConfigError
from lit_mm.families.idefics3 import with_tile_size
from lit_mm.families.processors import config_beside, input_side, layout_values, load
from lit_mm.families.spec import IMAGE_SIZE, PATCH_SIZE, ModelSpec, tiny_spec


@dataclass
class TinyInputs:
    image_size: int = IMAGE_SIZE
    """The side of a tile, in pixels."""
    patch_size: int = PATCH_SIZE
    """The side, in pixels, of the square that becomes one token."""
    fit: Literal["pad", "crop", "stretch"] = "pad"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    thumbnail: bool = True
    """Add the whole image as a last tile when there are several."""

    @cached_property
    def processor(self) -> ModelSpec:
        return tiny_spec(self.image_size, self.patch_size, fit=self.fit, thumbnail=self.thumbnail)


@dataclass
class PretrainedInputs:
    name: str
    """The model's name on the Hub, or its folder."""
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


@dataclass
class ComposedInputs:
    vision: str
    """The vision model's name on the Hub, or its folder."""
    language: str
    """The language model's name on the Hub, or its folder."""
    image_size: int | None = None
    """The side of a tile, in pixels. Default: the size that the vision model's processor gives."""
    feature_layer: int = -2
    """The vision model's layer whose output goes to the projector. -1 is the last."""
    fit: Literal["pad", "crop", "stretch"] = "pad"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    thumbnail: bool = True
    """Add the whole image as a last tile when there are several."""

    @cached_property
    def vision_config(self) -> Any:
        config = load("AutoConfig", self.vision)
        return getattr(config, "vision_config", None) or config

    @cached_property
    def processor(self) -> ModelSpec:
        from transformers import AutoModel

        images = load("AutoImageProcessor", self.vision)
        side, (mean, std) = self.image_size or input_side(images), layout_values(images)
        with torch.device("meta"):  # Counts the tokens of a tile without weights or work.
            tower = AutoModel.from_config(self.vision_config, attn_implementation="eager").eval()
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
        return self.joined_config(self.vision_config, load("AutoConfig", self.language))

    def joined_config(self, vision: Any, language: Any) -> Any:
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


MODEL_INPUTS = {"tiny": TinyInputs, "pretrained": PretrainedInputs, "composed": ComposedInputs}
"""By `model.kind`."""

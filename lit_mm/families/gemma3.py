"""Gemma 3: the image is stretched to one tile, and the tokens of an image see each other in both directions."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout, ModelInputs, TokenRows
from lit_mm.families.processors import layout_values, processed, side_of
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

NEEDS_CONFIG = "its attention masks are made from the model's config, and no `model_config` was given."


@dataclass(frozen=True)
class PackedMasks:
    """The attention masks of packed rows, by type of layer.

    The model's own masks are wrong there: its sliding layers look up a token's type by its position in the sample,
    so each later sample gets the first one's image block, in which its text can see ahead.
    """

    window: int
    blocks_in_full_layers: bool
    """Whether an image's tokens see ahead in the layers without a window too."""

    def __call__(self, is_image: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """(rows, 1, queries, keys), to be added to the scores: SDPA and eager attention both take that form."""
        places = torch.arange(positions.shape[1], device=positions.device)
        queries, keys = places[:, None], places[None]
        same_sample = _pairs_alike(places - positions)
        same_image = _pairs_alike((~is_image).cumsum(dim=1)) & is_image[:, :, None] & is_image[:, None]
        causal = same_sample & (keys <= queries)
        with_blocks = causal | (same_sample & same_image)
        visible = {
            "full_attention": with_blocks if self.blocks_in_full_layers else causal,
            "sliding_attention": with_blocks & (keys > queries - self.window),
        }
        return {
            kind: torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)[:, None]
            for kind, seen in visible.items()
        }


def _pairs_alike(values: torch.Tensor) -> torch.Tensor:
    return values[:, :, None] == values[:, None]


@dataclass(frozen=True)
class MaskedLayout(InputLayout):
    """Of a model whose attention is not plainly causal."""

    needs_masks = True

    def inputs(self, rows: TokenRows, dtype: torch.dtype, flash_attention: bool = False) -> ModelInputs:
        if rows.packed_positions is not None and flash_attention:
            raise ConfigError(
                "this model's packed rows need attention masks, and FlashAttention takes none. "
                "Set model.attention to sdpa or eager."
            )
        return super().inputs(rows, dtype)


@dataclass(frozen=True)
class ImageBlocks(MaskedLayout):
    """Tells the model which tokens are an image's."""

    image_id: int
    types_name: str
    """The model's argument for that."""
    masks: PackedMasks | None
    """None where the model's own are right for packed rows."""

    def inputs(self, rows: TokenRows, dtype: torch.dtype, flash_attention: bool = False) -> ModelInputs:
        is_image = rows.input_ids == self.image_id
        inputs = {**super().inputs(rows, dtype, flash_attention), self.types_name: is_image.long()}
        if rows.packed_positions is not None and self.masks is not None:
            inputs["attention_mask"] = self.masks(is_image, rows.packed_positions, dtype)
        return inputs


class Stretched(Family):
    """Stretches each image to one tile of its image processor's size."""

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self._images = images = processor.image_processor
        width, height = side_of(images.size, "width"), side_of(images.size, "height")
        if not (images.do_resize and width and height) or getattr(images, "do_center_crop", False):
            raise ConfigError(f"{type(images).__name__} is not set to stretch images to one size. Set family=generic.")
        self._tiling = Tiling((width, height))

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        return self._tiling

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        return {}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels] | None:
        return processed(self._images, image)


class Gemma3(Stretched):
    name = "gemma3"
    model_types = ("gemma3",)
    packs_with = ("gemma3_text",)
    processors = ("Gemma3Processor",)

    @classmethod
    def suits(cls, processor: Any) -> bool:
        per_call = getattr(processor, "images_kwargs", {}).get("do_pan_and_scan")
        return not (processor.image_processor.do_pan_and_scan or per_call)

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        if not self.suits(processor):
            raise ConfigError("the family gemma3 has no pan-and-scan. Turn do_pan_and_scan off, or set family=generic.")
        tokenizer = processor.tokenizer
        self.image_token, self.marker = str(tokenizer.image_token), str(tokenizer.boi_token)
        self.reserved = (tokenizer.boi_token, tokenizer.eoi_token)
        masks = None
        if config is None:
            self.cannot_pack = NEEDS_CONFIG
        elif config.get_text_config().use_bidirectional_attention:
            raise ConfigError("this model sets use_bidirectional_attention, so an answer would see itself. Unset it.")
        else:
            masks = PackedMasks(config.get_text_config().sliding_window, blocks_in_full_layers=True)
        self.layout = ImageBlocks(*layout_values(self._images), tokenizer.image_token_id, "token_type_ids", masks)

    def image_text(self, tiling: Tiling) -> ImageText:
        start, end = self.reserved
        return ImageText(f"\n\n{start}{self.image_token}{end}\n\n", (self.processor.image_seq_length,))

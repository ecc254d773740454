"""Gemma 4: each image keeps its shape and fills a budget of tokens, and its patches come with their positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, ModelInputs, TokenRows, WeightParts, joined
from lit_mm.families.gemma3 import NEEDS_CONFIG, ImageBlocks, PackedMasks
from lit_mm.families.processors import layout_values, resized_by
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

_BUDGETS = (70, 140, 280, 560, 1120)
"""The tokens per image that the processor offers."""
_TOKENS_PER_TILE = 256
"""The family has no tiles, so `max_tiles` counts this many tokens as one."""
_AUDIO = "audio_tower|embed_audio"


@dataclass(frozen=True)
class _Patches(ImageBlocks):
    """`images` is (patches, patch² × 3), row by row. Each image is padded to a budget on the device."""

    patch: int
    patches_per_token: int

    def _grid(self, size: Size) -> tuple[int, int]:
        """Rows and columns."""
        return size[1] // self.patch, size[0] // self.patch

    def stack(self, tiles: Sequence[Pixels]) -> torch.Tensor:
        grids = [tile.reshape(len(tile) // self.patch, self.patch, -1, 3 * self.patch) for tile in tiles]
        return joined([grid.swapaxes(1, 2) for grid in grids]).view(-1, 3 * self.patch**2)

    def stack_on_device(self, tiles: Sequence[torch.Tensor]) -> torch.Tensor:
        grids = [tile.reshape(len(tile) // self.patch, self.patch, -1, 3 * self.patch) for tile in tiles]
        return torch.cat([grid.swapaxes(1, 2).reshape(-1, 3 * self.patch**2) for grid in grids])

    def unstack(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> list[Pixels]:
        grids = [self._grid(tiling.tile) for tiling in tilings]
        parts = images.split([math.prod(grid) for grid in grids])
        return [
            part.view(rows, columns, self.patch, -1).transpose(1, 2).reshape(rows * self.patch, -1, 3).numpy()
            for (rows, columns), part in zip(grids, parts, strict=True)
        ]

    def normalise(self, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return super().normalise(images.view(-1, 3, 1, 1), dtype).view(images.shape)

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        if rows.images is None:
            return {}
        grids = [self._grid(tiling.tile) for tiling in rows.tilings]
        most = max(map(math.prod, grids))
        length = next(size for budget in _BUDGETS if (size := budget * self.patches_per_token) >= most)
        places = np.full((len(grids), length, 2), -1)
        for own, (down, across) in zip(places, grids, strict=True):
            own[: down * across, 1], own[: down * across, 0] = np.divmod(np.arange(down * across), across)
        filled = np.flatnonzero(places[..., 0] >= 0)
        return {"image_position_ids": torch.from_numpy(places), "patch_places": torch.from_numpy(filled)}

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        if rows.images is None:
            return {}
        positions = rows.prepared["image_position_ids"]
        values = rows.images.new_zeros((*positions.shape[:2], rows.images.shape[1]), dtype=dtype)
        values.flatten(0, 1).index_copy_(0, rows.prepared["patch_places"], self.normalise(rows.images, dtype))
        return {"pixel_values": values, "image_position_ids": positions}


class Gemma4(Family):
    name = "gemma4"
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    packs_with: ClassVar[tuple[str, ...]] = ("gemma4_text",)
    processors: ClassVar[tuple[str, ...]] = ("Gemma4Processor",)
    weight_parts = WeightParts(projector="embed_vision", vision="vision_tower", unused=_AUDIO)
    codec = "box_2d"
    layout: _Patches

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self._images = images = processor.image_processor
        if not images.do_resize:
            raise ConfigError(f"{type(images).__name__} does not resize, so most images would not fit. Set do_resize.")
        tokens = (getattr(processor, f"{name}_token", None) for name in ("boi", "eoi", "video", "audio", "boa", "eoa"))
        self.reserved = tuple(filter(None, tokens))
        self._token_side = images.patch_size * images.pooling_kernel_size
        masks = None
        if config is None:
            self.cannot_pack = NEEDS_CONFIG
        elif config.get_text_config().use_bidirectional_attention == "all":
            raise ConfigError(
                "this model has use_bidirectional_attention=all, so an answer would see itself. Unset it."
            )
        elif config.get_text_config().use_bidirectional_attention == "vision":
            masks = PackedMasks(config.get_text_config().sliding_window, blocks_in_full_layers=False)
        self.layout = _Patches(
            *layout_values(images),
            image_id=processor.image_token_id,
            types_name="mm_token_type_ids",
            masks=masks,
            patch=images.patch_size,
            patches_per_token=images.pooling_kernel_size**2,
        )

    def _budget(self, max_tiles: int | None) -> int:
        most = min(self._images.max_soft_tokens, (max_tiles or math.inf) * _TOKENS_PER_TILE)
        return max(budget for budget in _BUDGETS if budget <= most)

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """Under a cap, the size is the one that the processor gives with the largest of its budgets that fits."""
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        budget, pooling = self._budget(max_tiles), self._images.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(
            size[1], size[0], self._images.patch_size, budget * pooling**2, pooling
        )
        return Tiling((width, height), worth=math.ceil(budget / _TOKENS_PER_TILE))

    def stand_in(self) -> tuple[Tiling, list[Pixels]]:
        side = self._token_side
        return Tiling((side, side)), [np.full((side, side, 3), 255, np.uint8)]

    def image_text(self, tiling: Tiling) -> ImageText:
        text = f"{self.processor.boi_token}{self.image_token}{self.processor.eoi_token}"
        return ImageText(text, (math.prod(tiling.tile) // self._token_side**2,))

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        return {"max_soft_tokens": self._budget(max_tiles)}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        return [resized_by(self._images, np.array(image), tiling.tile)]


class Gemma4Unified(Gemma4):
    """It has no vision tower: a token is made from one large patch. Its own masks are right for packed rows."""

    name = "gemma4_unified"
    model_types = ("gemma4_unified",)
    packs_with = ("gemma4_unified_text",)
    processors = ("Gemma4UnifiedProcessor",)
    weight_parts = WeightParts(projector=r"embed_vision\.multimodal_embedder", vision="embed_vision", unused=_AUDIO)

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self.layout = replace(self.layout, masks=None, patch=self._token_side, patches_per_token=1)
        self.cannot_pack = None

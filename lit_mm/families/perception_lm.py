"""PerceptionLM: a thumbnail, then the image stretched to the grid that enlarges it most."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout, ModelInputs, TokenRows, thumbnails_first
from lit_mm.families.processors import layout_values, processed, resized_by
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision import rendering
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling


@dataclass(frozen=True)
class _Layout(InputLayout):
    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        """The model flattens (images, tiles) at once, so all tiles go as those of one image."""
        if rows.images is None:
            return {}
        return {"pixel_values": self.normalise(thumbnails_first(rows.images, rows.tilings), dtype)[None]}


@cache
def _grids(most: int) -> list[tuple[int, int]]:
    """Columns and rows in the processor's order, which settles ties: shape by shape, the largest grid first."""
    by_shape: dict[float, list[tuple[int, int]]] = {}
    for count in range(most, 0, -1):
        for columns in range(1, count + 1):
            rows, left = divmod(count, columns)
            if not left:
                by_shape.setdefault(columns / rows, []).append((columns, rows))
    return [grid for grids in by_shape.values() for grid in grids]


def _best_grid(size: Size, side: int, most: int) -> tuple[int, int]:
    """Of the grids that hold the image, the one that enlarges it most. Else the nearest shape that is squarer."""
    width, height = size
    shape = width / height

    def short_side(grid: tuple[int, int]) -> float:
        scale = min(grid[0] * side / width, grid[1] * side / height)
        if shape == 1:
            return scale * height
        return math.floor(scale * width / shape if shape > 1 else scale * height * shape)

    grids = _grids(most)
    if holding := [(columns, rows) for columns, rows in grids if columns * side >= width and rows * side >= height]:
        return max(reversed(holding), key=short_side)
    if shape >= 1:
        return max((grid for grid in grids if grid[0] / grid[1] <= shape), key=lambda grid: grid[0] / grid[1])
    return min((grid for grid in grids if grid[0] / grid[1] > shape), key=lambda grid: grid[0] / grid[1])


class PerceptionLM(Family):
    name = "perception_lm"
    model_types = ("perception_lm",)
    packs_with = ("llama",)
    processors = ("PerceptionLMProcessor",)
    codec = "digits"
    image_tokens = 13 * 256

    def __init__(self, processor: Any, config: Any = None) -> None:
        if not processor.patch_size:
            raise ConfigError("the PerceptionLM processor has no patch_size. Set it from the model's vision config.")
        super().__init__(processor, config)
        self._images = processor.image_processor
        if not self._images.do_resize:
            raise ConfigError("the PerceptionLM processor has do_resize off, so it makes no tiles. Turn it on.")
        self.layout = _Layout(*layout_values(self._images))
        self._side = int(self._images.tile_size)
        self._tokens = (self._side // processor.patch_size // processor.pooling_ratio) ** 2

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """Even a grid of one tile has a thumbnail."""
        if self._images.vision_input_type != "thumb+tile":
            return self.frame_tiling(size)
        most = min(self._images.max_num_tiles, max_tiles or self._images.max_num_tiles)
        return Tiling((self._side, self._side), *_best_grid(size, self._side, most), thumbnail=True)

    def frame_tiling(self, size: Size) -> Tiling:
        return Tiling((self._side, self._side))

    def crop_tiling(self) -> Tiling:
        return replace(super().crop_tiling(), thumbnail=False)

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self._tokens * tiling.count,))

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        most = self._images.max_num_tiles
        return {"max_num_tiles": min(most, max_tiles or most)}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        """The processor takes no cap in a call. So it resizes the image to one tile, and then to the whole grid."""
        thumbnail = processed(self._images, image, vision_input_type="vanilla")
        if not tiling.thumbnail:
            return thumbnail
        return rendering.cut(resized_by(self._images, np.array(image), tiling.grid), tiling) + thumbnail

"""Idefics3 and SmolVLM: the image is stretched to a grid, and each tile is announced by its row and column."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout, ModelInputs, TokenRows
from lit_mm.families.processors import layout_values, processed, side_of
from lit_mm.families.video_form import VideoForm
from lit_mm.runtime.validation import Count, check
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling, Timing

_FENCE, _GLOBAL = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class _Layout(InputLayout):
    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        """The model flattens (rows, tiles) at once, so all tiles go as one row and none has to be padding."""
        return {} if rows.images is None else {"pixel_values": self.normalise(rows.images, dtype)[None]}


class SmolVLMVideo(VideoForm):
    """SmolVLM2 takes a clip as images of one tile, after a sentence on its length and each after its time."""

    def __init__(self, processor: Any, frame: ImageText, side: int) -> None:
        """`frame` is the text of an image of one tile, and `side` the size of that."""
        self.videos, self._frame, self.tile = processor.video_processor, frame, (side, side)
        self.token, self.marker = str(processor.image_token), None
        if self.videos.fps is None or self.videos.num_frames is None:
            self.default_fps, self.default_frames = 1, 64  # Those of the published models.

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        from transformers.models.smolvlm import processing_smolvlm as words

        count, length = len(timing.indexes), timedelta(seconds=int(timing.seconds))
        text = words.DEFAULT_VIDEO_INTRO.format(frame_count=words.num2words(count), video_duration=length)
        for time in timing.times:
            minutes, seconds = divmod(int(time), 60)
            text += words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02}:{seconds:02}") + self._frame.text
        return ImageText(text + words.DEFAULT_MEDIA_OUTTRO, self._frame.repeats * count)

    def exact_frames(self, frames: Sequence[Pixels], tiling: Tiling) -> list[Pixels]:
        if side_of(self.videos.max_image_size, "longest_edge") != self.tile[0]:
            return super().exact_frames(frames, tiling)
        options = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        resized = self.videos([video], **options)["pixel_values"][0]
        return list(resized.float().round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy())

    def by_rate(self, clip: Any, fps: float | None) -> Sequence[int]:
        most = self.videos.num_frames or self.default_frames
        return list(self.videos.sample_frames(clip, num_frames=most, fps=fps or self.videos.fps or self.default_fps))

    def by_count(self, clip: Any, frames: int) -> Sequence[int]:
        """To the processor a count is only a cap, so a short clip needs a higher rate to reach it."""
        fps = max(self.videos.fps or self.default_fps or 1, frames / clip.duration)
        return list(self.videos.sample_frames(clip, num_frames=frames, fps=fps))


class Idefics3(Family):
    name = "idefics3"
    model_types = ("idefics3", "smolvlm")
    packs_with = ("llama",)
    processors = ("Idefics3Processor", "SmolVLMProcessor")

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self.reserved = (_FENCE, _GLOBAL, *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)))
        self._images = processor.image_processor
        self.layout = _Layout(*layout_values(self._images))
        self._tokens = int(processor.image_seq_len)
        self._tile = side_of(self._images.max_image_size, "longest_edge") or 364
        self._edge = side_of(self._images.size, "longest_edge") or self._tile
        if getattr(processor, "video_processor", None) is not None:
            self.video = SmolVLMVideo(processor, self.image_text(Tiling((self._tile, self._tile))), self._tile)

    def _grid(self, size: Size, edge: int) -> tuple[int, int]:
        """The processor's arithmetic, with its order of divisions and roundings, which decides borderline sizes."""
        long, short = max(size), min(size)
        wide = size[0] >= size[1]

        def shorter(long_now: int, short_now: int, long_next: int) -> int:
            return int(long_next / (long_now / short_now)) if wide else int(long_next * (short_now / long_now))

        if self._images.do_resize:
            short = shorter(long, short, edge)
            long, short = edge, max(1, short + short % 2)
        along = math.ceil(long / self._tile)
        across = max(1, math.ceil(shorter(long, short, along * self._tile) / self._tile))
        return (along, across) if wide else (across, along)

    def _edge_within(self, max_tiles: int | None) -> int:
        """The `longest_edge` at which no image has more tiles."""
        return min(self._edge, math.isqrt(max_tiles) * self._tile) if max_tiles else self._edge

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        return self._at_first_edge(size, [self._edge_within(max_tiles)], max_tiles)

    def _at_first_edge(self, size: Size, edges: Sequence[int], max_tiles: int | None) -> Tiling:
        grids = (self._grid(size, edge) for edge in edges if self._images.do_image_splitting)
        columns, rows = next((grid for grid in grids if not max_tiles or grid[0] * grid[1] <= max_tiles), (1, 1))
        return Tiling((self._tile, self._tile), columns, rows, thumbnail=columns * rows > 1)

    def image_text(self, tiling: Tiling) -> ImageText:
        grid = "".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{self.image_token}" for column in range(tiling.columns))
            + "\n"
            for row in range(tiling.rows)
        )
        whole = f"{_FENCE}{_GLOBAL}{self.image_token}{_FENCE}"
        return ImageText(f"{grid}\n{whole}" if tiling.thumbnail else whole, (self._tokens,) * tiling.count)

    def serving(self, max_tiles: int | None) -> Mapping[str, object] | None:
        """One tile is made in one resize. Its `size` is for servers that count tiles by that alone, as llama.cpp."""
        if not (max_tiles and self._images.do_image_splitting):
            return {}
        edge = self._edge_within(max_tiles)
        whole = {"do_image_splitting": False, "do_resize": False} if edge == self._tile else {}
        return {"size": {"longest_edge": edge}, **whole} if whole or self._images.do_resize else None

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        options = Idefics3.serving(self, max(tiling.columns, tiling.rows) ** 2) or {}
        return processed(self._images, image, do_pad=False, **options)  # Its padding would make floats of the tiles.


class Idefics3AnyGrid(Idefics3):
    """Under `max_tiles`, each image has the longest edge at which it fits. No processor does that, and so no export."""

    name = "idefics3_any_grid"

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        shorter = range((self._edge - 1) // self._tile * self._tile, 0, -self._tile)
        return self._at_first_edge(size, [self._edge, *shorter], max_tiles)

    def serving(self, max_tiles: int | None) -> Mapping[str, object] | None:
        is_square = max_tiles == 1 or self._edge_within(max_tiles) == self._edge
        return super().serving(max_tiles) if is_square else None


def with_tile_size(processor: Any, config: Any, side: int | None) -> Any:
    """The processor, changed to make tiles of `side` pixels. An image keeps its grid, and a tile gets fewer tokens.

    SmolVLM's tower spreads its position embeddings over an input of any size.
    """
    if side is None:
        return processor
    check("tile_size", side, Count)
    if type(processor).__name__ != "Idefics3Processor":
        raise ConfigError(f"tile_size is for SmolVLM and Idefics3, not for a {config.model_type} model. Remove it.")
    images, per_token = processor.image_processor, config.vision_config.patch_size * config.scale_factor
    own = side_of(images.max_image_size, "longest_edge") or config.vision_config.image_size
    if side % per_token or side > own:
        raise ConfigError(f"tile_size must be a multiple of {per_token} up to {own}, not {side}.")
    images.size = type(images.size)(longest_edge=(side_of(images.size, "longest_edge") or own) * side // own)
    images.max_image_size = {"longest_edge": side}
    processor.image_seq_len = (side // per_token) ** 2
    return processor

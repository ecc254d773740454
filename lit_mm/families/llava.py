"""LLaVA, which takes an image as one tile, and LLaVA-NeXT and LLaVA-OneVision, which add a grid of tiles."""

import math
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout, ModelInputs, TokenRows, WeightParts, thumbnails_first
from lit_mm.families.processors import input_side, layout_values, processed, side_of
from lit_mm.families.video_form import VideoForm
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling, Timing


def square_images(tiling: Tiling, layout: InputLayout) -> Any:
    """LLaVA's image processor, set to make the one tile of `tiling`. Unlike CLIP's, it can pad."""
    from transformers import LlavaImageProcessor

    square = {"height": tiling.tile[1], "width": tiling.tile[0]}
    size = {"shortest_edge": tiling.tile[0]} if tiling.fit == "crop" else square
    values = {"image_mean": list(layout.mean), "image_std": list(layout.std)}
    return LlavaImageProcessor(size=size, crop_size=square, do_pad=tiling.fit == "pad", **values)


class Llava(Family):
    """One tile per image, fitted as the checkpoint's image processor does."""

    name = "llava"
    model_types = ("llava", "vipllava")
    packs_with = ("llama",)
    processors = ("LlavaProcessor",)

    def __init__(self, processor: Any, config: Any = None) -> None:
        if not processor.patch_size:
            raise ConfigError("the LLaVA processor has no patch_size. Set it from the model's vision config.")
        super().__init__(processor, config)
        self.max_length = self.within_context(self.max_length)
        self._images = processor.image_processor
        self.layout = InputLayout(*layout_values(self._images))
        side = input_side(self._images)
        extra = processor.num_additional_image_tokens - (processor.vision_feature_select_strategy == "default")
        self._tokens = (side // processor.patch_size) ** 2 + extra
        short = side_of(self._images.size, "shortest_edge")
        pads = getattr(self._images, "do_pad", False) and hasattr(self._images, "pad_to_square")
        fit = "pad" if pads else "crop" if short else "stretch"
        self._tiling = Tiling((side, side), fit=fit, zoom=(short or side) / side)

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        return self._tiling

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self._tokens,))

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        return {}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels] | None:
        return processed(self._images if tiling == self._tiling else square_images(tiling, self.layout), image)


@dataclass(frozen=True)
class _SizedLayout(InputLayout):
    """The model works out each image's grid and margin from `image_sizes`."""

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        sizes = [(tiling.original or tiling.tile)[::-1] for tiling in rows.tilings if not tiling.timing]
        return super().prepare(rows) | ({"image_sizes": torch.tensor(sizes)} if sizes else {})

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        if rows.images is None:
            return {}
        return {
            "pixel_values": self.normalise(thumbnails_first(rows.images, rows.tilings), dtype),
            "image_sizes": rows.prepared["image_sizes"],
        }


class LlavaNext(Family):
    """A thumbnail, then the image in its own shape on the best of a list of grids.

    The model drops the features of the grid's margin, and the thumbnail has no margin. So boxes are relative to the
    image.
    """

    name = "llava_next"
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)
    packs_with: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    processors: ClassVar[tuple[str, ...]] = ("LlavaNextProcessor",)
    weight_parts = WeightParts(projector="multi_modal_projector|image_newline")

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self.max_length = self.within_context(32768)
        self.images = processor.image_processor
        self.layout = _SizedLayout(*layout_values(self.images))
        self.side = input_side(self.images)
        if side_of(self.images.size, "height", "shortest_edge") != self.side:
            raise ConfigError("the processor's size and crop_size differ, so it crops each tile. Make them equal.")
        self._resolutions = list(map(tuple, self.images.image_grid_pinpoints))
        if list(map(tuple, getattr(config, "image_grid_pinpoints", self._resolutions))) != self._resolutions:
            raise ConfigError("the processor's image_grid_pinpoints differ from the model's. Make them equal.")
        self._patches, tokens = self.tile_features()
        self.thumbnail_tokens = tokens - (processor.vision_feature_select_strategy == "default")

    def tile_features(self) -> tuple[int, int]:
        """How many the vision tower gives along a tile's side, and in all."""
        if not self.processor.patch_size:
            raise ConfigError("the LLaVA-NeXT processor has no patch_size. Set it from the model's vision config.")
        patches = self.side // self.processor.patch_size
        return patches, patches**2 + self.processor.num_additional_image_tokens

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """Under a cap, the grid is the best that is within it, or else one of the smallest."""
        natural = self._best(size, self._resolutions)
        if not max_tiles or natural.budget <= max_tiles:
            return natural
        most = max(max_tiles * self.side**2, min(map(math.prod, self._resolutions)))
        capped = self._best(size, [resolution for resolution in self._resolutions if math.prod(resolution) <= most])
        if capped == natural:
            return natural
        # The model knows no cap, so it is told of a smaller image, for which it chooses this grid and this margin.
        width, height = capped.canvas
        sizes = (width, height), (width, max(1, height - 1)), (max(1, width - 1), height)
        smaller = (self._best(told, self._resolutions) for told in sizes)
        return min(smaller, key=lambda t: (t.budget, t.grid != capped.grid, self.kept(t) != self.kept(capped)))

    def _best(self, size: Size, resolutions: list[tuple[int, ...]]) -> Tiling:
        from transformers.image_processing_utils import select_best_resolution

        height, width = select_best_resolution(size[::-1], resolutions)
        return Tiling((self.side, self.side), width // self.side, height // self.side, thumbnail=True, original=size)

    def crop_tiling(self) -> Tiling:
        return replace(self.tiling((self.side, self.side), 1), fit="pad", crop=True)

    def kept(self, tiling: Tiling) -> tuple[int, int]:
        """Columns and rows of the grid's features that the model keeps, with its own roundings."""
        width, height = tiling.original or tiling.tile
        columns, rows = tiling.columns * self._patches, tiling.rows * self._patches
        if width / height > columns / rows:
            return columns, rows - (rows - int(round(height * (columns / width), 7))) // 2 * 2
        return columns - (columns - int(round(width * (rows / height), 7))) // 2 * 2, rows

    def image_text(self, tiling: Tiling) -> ImageText:
        """One more token ends each row of features."""
        columns, rows = self.kept(tiling)
        return ImageText(self.image_token, (self.thumbnail_tokens + (columns + 1) * rows,))

    def serving(self, max_tiles: int | None) -> dict[str, object] | None:
        """The model chooses the grid again by itself, so a processor with fewer grids would not fit it."""
        largest = max(map(math.prod, self._resolutions)) // self.side**2
        return None if max_tiles and max_tiles < largest else {}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        thumbnail, *grid = processed(self.images, image, image_grid_pinpoints=[list(tiling.grid[::-1])])
        return [*grid, thumbnail]


@dataclass(frozen=True)
class _GroupedLayout(_SizedLayout):
    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        groups = _groups([tiling for tiling in rows.tilings if not tiling.timing])
        return super().prepare(rows) | ({"batch_num_images": torch.tensor(groups)} if groups else {})

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        if rows.images is None:
            return {}
        parts = list(zip(rows.tilings, rows.images.split([tiling.count for tiling in rows.tilings]), strict=True))
        inputs: ModelInputs = {}
        if clips := [frames for tiling, frames in parts if tiling.timing]:
            inputs["pixel_values_videos"] = self.normalise(torch.stack(clips), dtype)
        if tilings := [tiling for tiling in rows.tilings if not tiling.timing]:
            tiles = torch.cat([tiles for tiling, tiles in parts if not tiling.timing]) if clips else rows.images
            inputs |= super().image_inputs(replace(rows, images=tiles, tilings=tilings), dtype)
            inputs["batch_num_images"] = rows.prepared["batch_num_images"]
        return inputs


def _groups(tilings: list[Tiling]) -> list[int]:
    """The model expects a grid for an image in a group of one, and else one tile. So samples may share a group."""
    counts = []
    for has_grid, run in groupby(tilings, lambda tiling: tiling.thumbnail):
        images = len(list(run))
        counts += [1] * images if has_grid else [images]
    return counts


class _Video(VideoForm):
    """The model takes all clips of a batch as one tensor, and pools each frame's features two by two."""

    default_frames = 8
    same_length = True

    def __init__(self, processor: Any, side: int, patches: int) -> None:
        super().__init__(processor)
        self.tile, self._tokens = (side, side), math.ceil(patches / 2) ** 2

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        return ImageText(self.token, (self._tokens * len(timing.indexes) + 1,))


class LlavaOnevision(LlavaNext):
    """A sample's only image is tiled as in LLaVA-NeXT. One of several gets one tile, as does a frame."""

    name = "llava_onevision"
    model_types = ("llava_onevision",)
    packs_with = ("qwen2",)
    processors = ("LlavaOnevisionProcessor",)

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        values = layout_values(self.images)
        self.layout = _GroupedLayout(*values)
        self._most_features = int(processor.vision_aspect_ratio.removeprefix("anyres_max_")) * self._patches**2
        videos = getattr(processor, "video_processor", None)
        if videos is not None and (input_side(videos), layout_values(videos)) == (self.side, values):
            self.video = _Video(processor, self.side, self._patches)

    def tile_features(self) -> tuple[int, int]:
        tokens = self.processor.num_image_tokens
        if not tokens:
            raise ConfigError("the LLaVA-OneVision processor has no num_image_tokens. Set it to a tile's patches.")
        return math.isqrt(tokens), tokens

    def among_others(self, tiling: Tiling) -> Tiling:
        return Tiling(tiling.tile, fit="pad", crop=tiling.crop)

    def kept(self, tiling: Tiling) -> tuple[int, int]:
        """The model shrinks features that are well beyond its limit."""
        columns, rows = super().kept(tiling)
        excess = math.sqrt(columns * rows / self._most_features)
        return (int(columns // excess), int(rows // excess)) if excess > 1.1 else (columns, rows)

    def image_text(self, tiling: Tiling) -> ImageText:
        if tiling.thumbnail:
            return super().image_text(tiling)
        return ImageText(self.image_token, (self.thumbnail_tokens + 1,))

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        if tiling.thumbnail:
            return super().exact_tiles(image, tiling)
        # The processor makes one tile only of an image that has company.
        return processed(self.images, [image, Image.new("RGB", (4, 4))])[:1]

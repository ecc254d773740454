"""InternVL: the image is stretched to the grid whose shape is nearest its own, and a thumbnail follows."""

import copy
from collections.abc import Sequence
from typing import Any

from PIL import Image

from lit_mm.families.family import Family, InputLayout
from lit_mm.families.processors import input_side, layout_values, processed
from lit_mm.families.video_form import VideoForm
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling, Timing

_OF_IMAGES = ("size", "image_mean", "image_std")


class _Video(VideoForm):
    """Each frame is an image of one tile, after its number."""

    default_frames = 8

    def __init__(self, processor: Any, tile: Tiling, frame: ImageText) -> None:
        super().__init__(processor)
        self.token, self.tile, self._frame = str(processor.image_token), tile.tile, frame
        # The model's own code prepares a frame as it does an image, whatever the video processor is set to.
        self._as_images = {name: getattr(processor.image_processor, name) for name in _OF_IMAGES}
        self.videos = copy.copy(self.videos)
        vars(self.videos).update(self._as_images)

    def serving(self, tokens: int) -> dict[str, object]:
        return super().serving(tokens) | self._as_images

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        lines = (f"Frame{number}: {self._frame.text}" for number in range(1, tiling.count + 1))
        return ImageText("\n".join(lines), self._frame.repeats * tiling.count)

    def by_rate(self, clip: Any, fps: float | None) -> Sequence[int]:
        frames = int(clip.duration * min(fps or 1, clip.fps))
        return self.by_count(clip, max(1, frames))


class InternVL(Family):
    name = "internvl"
    model_types = ("internvl",)
    packs_with = ("qwen2", "qwen3")
    processors = ("InternVLProcessor",)
    max_length = 16384

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        # The style is named, as a tokenizer that comes from Qwen's has Qwen's box tokens too.
        self.codec = {"name": "thousandths", "style": "internvl"}
        self.reserved = self._start, self._end = str(processor.start_image_token), str(processor.end_image_token)
        self._images = processor.image_processor
        self.layout = InputLayout(*layout_values(self._images))
        self._side = input_side(self._images)
        self._tokens = int(processor.image_seq_length)
        if processor.video_processor is not None:
            tile = Tiling((self._side, self._side))
            self.video = _Video(processor, tile, self.image_text(tile))

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """The processor always asks for a grid, whatever its image processor's `crop_to_patches` says."""
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        most = min(self._images.max_patches, max_tiles or self._images.max_patches)
        tile = self._side, self._side
        columns, rows = get_optimal_tiled_canvas(size[::-1], tile, min(self._images.min_patches, most), most)
        return Tiling(tile, columns, rows, thumbnail=columns * rows > 1)

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self._start + self.image_token + self._end, (self._tokens * tiling.count,))

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        most = min(self._images.max_patches, max_tiles or self._images.max_patches)
        return {"min_patches": min(self._images.min_patches, most), "max_patches": most}

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        return processed(
            self._images, image, crop_to_patches=True, min_patches=tiling.budget, max_patches=tiling.budget
        )

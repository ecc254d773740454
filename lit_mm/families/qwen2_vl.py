"""Qwen2-VL and Qwen2.5-VL: each image keeps its own resolution, and its tokens have positions on three axes."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from lit_mm.families.family import Family
from lit_mm.families.processors import layout_values
from lit_mm.families.qwen_patches import ClockedPatches, Patches
from lit_mm.families.qwen_sizes import Sizing
from lit_mm.families.qwen_tower import QwenTower
from lit_mm.families.qwen_video import Qwen2Video, QwenVideo
from lit_mm.families.serving import Serving
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling


def _patch_shape(processor: Any) -> tuple[int, int, int]:
    return processor.patch_size, processor.merge_size, processor.temporal_patch_size


def _resizes_with_torchvision(processor: Any) -> bool:
    """Else it does so with Pillow. Older releases of transformers call the first kind fast."""
    return bool(processor.backend == "torchvision" if hasattr(processor, "backend") else processor.is_fast)


class Qwen2VL(Family):
    name = "qwen2_vl"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    packs_with: ClassVar[tuple[str, ...]] = ("qwen2_vl_text",)
    processors: ClassVar[tuple[str, ...]] = ("Qwen2VLProcessor",)
    codec = "thousandths"
    video_form: ClassVar[type[QwenVideo]] = Qwen2Video

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        self._images = images = processor.image_processor
        self._sizing, videos = Sizing.of(images), processor.video_processor
        known = self.tokenizer.get_added_vocab()
        if videos is not None and _patch_shape(videos) == _patch_shape(images) and videos.do_resize:
            self.video = self.video_form(processor)
        self.layout = self.layout_kind()(
            *layout_values(images),
            *_patch_shape(images),
            image_id=self.tokenizer.convert_tokens_to_ids(self.image_token),
            video_id=known.get(str(processor.video_token), -1),
            tower=None if config is None else QwenTower.of(config.vision_config),
        )

    def layout_kind(self) -> Callable[..., Patches]:
        return Patches

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        return self._sizing.tiling(size, max_tiles)

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self._sizing.tokens(tiling),))

    def serving(self, max_tiles: int | None) -> Serving:
        return self._sizing.serving(self._images, max_tiles)

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        from torchvision.transforms.v2 import functional

        if not _resizes_with_torchvision(self._images):
            return [np.array(image.resize(tiling.tile, int(self._images.resample)))]
        planes = functional.resize(functional.pil_to_tensor(image), list(tiling.tile[::-1]), int(self._images.resample))
        return [planes.permute(1, 2, 0).numpy()]


class Qwen25VL(Qwen2VL):
    name = "qwen2_5_vl"
    model_types = ("qwen2_5_vl",)
    packs_with = ("qwen2_5_vl_text",)
    processors = ("Qwen2_5_VLProcessor",)
    codec = "pixels"

    def __init__(self, processor: Any, config: Any = None) -> None:
        self._rate = getattr(getattr(config, "vision_config", None), "tokens_per_second", None)
        super().__init__(processor, config)
        if self.video is not None and self._rate is None:
            self.video.cannot_pack = "their positions in time depend on the model's config. Pass `model_config`."

    def layout_kind(self) -> Callable[..., Patches]:
        return partial(ClockedPatches, positions_per_second=self._rate)

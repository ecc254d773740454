"""Qwen2-VL to Qwen3.5: each image keeps its own resolution, and its tokens have positions on three axes."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family
from lit_mm.families.processors import layout_values, resized_by
from lit_mm.families.qwen_patches import ClockedPatches, Patches, QwenTower, RecurrentPatches, StampedPatches
from lit_mm.families.qwen_sizes import Qwen2Video, Qwen3Video, QwenVideo, Sizing
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling


def _patch_shape(processor: Any) -> tuple[int, int, int]:
    return processor.patch_size, processor.merge_size, processor.temporal_patch_size


class Qwen2VL(Family):
    name = "qwen2_vl"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    packs_with: ClassVar[tuple[str, ...]] = ("qwen2_vl_text",)
    processors: ClassVar[tuple[str, ...]] = ("Qwen2VLProcessor",)
    codec = "thousandths"
    image_tokens = 2048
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

    def cap_within(self, tokens: float, max_tiles: int | None) -> int | None:
        return self._sizing.cap_within(tokens, max_tiles)

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self._sizing.tokens(tiling),))

    def serving(self, max_tiles: int | None) -> dict[str, object]:
        return self._sizing.serving(self._images, max_tiles)

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels]:
        if self._images.backend == "torchvision":
            return [resized_by(self._images, np.array(image), tiling.tile)]
        return [np.array(image.resize(tiling.tile, int(self._images.resample)))]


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


class Qwen3VL(Qwen2VL):
    """Images as in Qwen2-VL, boxes as JSON in thousandths, and clips with time stamps."""

    name = "qwen3_vl"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    packs_with: ClassVar[tuple[str, ...]] = ("qwen3_vl_text", "qwen3_vl_moe_text")
    processors: ClassVar[tuple[str, ...]] = ("Qwen3VLProcessor",)
    codec = "json_thousandths"
    video_form = Qwen3Video

    def __init__(self, processor: Any, config: Any = None) -> None:
        for setting in ("do_resize", "do_rescale"):
            if not getattr(processor.image_processor, setting):
                raise ConfigError(f"the image processor has {setting}=False, which lit_mm cannot honour. Turn it on.")
        super().__init__(processor, config)
        self.reserved = (str(processor.vision_start_token), str(processor.vision_end_token))

    def layout_kind(self) -> Callable[..., Patches]:
        return StampedPatches


class Qwen35(Qwen3VL):
    """It has Qwen3-VL's processor class, so only the model's config tells the two apart."""

    name = "qwen3_5"
    model_types = ("qwen3_5", "qwen3_5_moe")
    packs_with = ("qwen3_5_text", "qwen3_5_moe_text")
    processors = ()
    packs_on_cpu = False

    def __init__(self, processor: Any, config: Any = None) -> None:
        from transformers.utils import import_utils

        if not (import_utils.is_flash_linear_attention_available() and import_utils.is_causal_conv1d_available()):
            self.cannot_pack = (
                "its linear-attention layers carry state from one sample into the next, "
                "unless they run on a GPU with the packages flash-linear-attention and causal-conv1d."
            )
        super().__init__(processor, config)

    def layout_kind(self) -> Callable[..., Patches]:
        return StampedPatches if self.cannot_pack else RecurrentPatches

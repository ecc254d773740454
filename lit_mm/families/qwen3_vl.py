"""Qwen3-VL and Qwen3.5: images as in Qwen2-VL, boxes as JSON in thousandths, and clips with time stamps."""

from collections.abc import Callable
from typing import Any, ClassVar

from lit_mm.errors import ConfigError
from lit_mm.families.qwen2_vl import Qwen2VL
from lit_mm.families.qwen_patches import Patches, RecurrentPatches, StampedPatches
from lit_mm.families.qwen_video import Qwen3Video


class Qwen3VL(Qwen2VL):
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

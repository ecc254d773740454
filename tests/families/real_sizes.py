"""Each preset's processor with the image and video sizes of its published checkpoint, and a stand-in tokenizer."""

import transformers

from tests.families.zoo import all_models


def _square(side):
    return {"height": side, "width": side}


def _pixels(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


_CLIP = {"size": {"shortest_edge": 336}, "crop_size": _square(336)}
_QWEN2 = _pixels(3136, 12845056), _pixels(3136, 12845056), {}
_PATCHES = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN3 = _pixels(256**2, 4096**2) | _PATCHES, _pixels(4096, 25165824), {}
_SMOL = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
_NEXT_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_ONEVISION_GRIDS = [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)]
SETTINGS = {
    "idefics3": (_SMOL, None, {"image_seq_len": 64}),
    "smolvlm2": (_SMOL, {**_SMOL, "fps": 1, "num_frames": 64}, {"image_seq_len": 64}),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_5": _QWEN3,
    "gemma3": ({"size": _square(896)}, None, {"image_seq_length": 256}),
    "gemma4": ({"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}, None, {}),
    "internvl": ({"size": _square(448), "max_patches": 12}, {}, {"image_seq_length": 256}),
    "llava": (_CLIP, None, {"patch_size": 14}),
    "llava_next": ({**_CLIP, "image_grid_pinpoints": _NEXT_GRIDS}, None, {"patch_size": 14}),
    "llava_onevision": (
        {"size": _square(384), "image_grid_pinpoints": _ONEVISION_GRIDS},
        {"size": _square(384)},
        {"num_image_tokens": 729, "vision_aspect_ratio": "anyres_max_9"},
    ),
    "mistral3": ({"size": {"longest_edge": 1540}, "patch_size": 14}, None, {}),
    "paligemma": ({"size": _square(224), "image_seq_length": 256}, None, {"image_seq_length": 256}),
    "perception_lm": ({"tile_size": 448, "max_num_tiles": 36}, None, {"patch_size": 14, "pooling_ratio": 2}),
}
"""By the zoo's name: the settings of the image processor, the video processor and the processor itself."""
_CONTEXTS = {"llava": 4096, "llava_next": 32768, "llava_onevision": 32768}


def at_real_size(name):
    """The processor and the config. Only for the Qwen models does the config's tower fit those sizes."""
    (processor, config), (for_images, for_videos, own) = all_models()[name](), SETTINGS[name]
    processor.image_processor = type(processor.image_processor)(**for_images)
    if for_videos is not None:
        processor.video_processor = type(processor.video_processor)(**for_videos)
    vars(processor).update(own)
    if name == "gemma3":  # It spells out an image's tokens once, when it is built.
        parts = processor.image_processor, processor.tokenizer, processor.chat_template
        processor = transformers.Gemma3Processor(*parts, **own)
    if name in _CONTEXTS:
        config.text_config.max_position_embeddings = _CONTEXTS[name]
    if "image_grid_pinpoints" in for_images:
        config.image_grid_pinpoints = for_images["image_grid_pinpoints"]
    return processor, config

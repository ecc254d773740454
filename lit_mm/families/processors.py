"""Load a Hugging Face processor, and read from it what a family needs."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.samples import Size
from lit_mm.vision.decoding import Pixels


def load(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`."""
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ConfigError(f"cannot load {name!r} with {kind}: {cause} Give a hub name or a model's folder.") from None


def config_beside(name: str) -> Any:
    """The model's config, or None where a name or folder holds only a processor."""
    try:
        return load("AutoConfig", name)
    except ConfigError:
        return None


def processed(image_processor: Any, image: Image.Image | list[Image.Image], **options: Any) -> list[Pixels]:
    """An image processor's tiles of one image or one sample's images, before it scales and normalises them."""
    values = image_processor([image], do_rescale=False, do_normalize=False, return_tensors="pt", **options)
    tiles = values["pixel_values"].flatten(0, -4)
    tiles = tiles if tiles.dtype == torch.uint8 else tiles.float().round().clamp(0, 255).to(torch.uint8)
    return list(tiles.permute(0, 2, 3, 1).numpy())


def resized_by(processor: Any, pixels: Pixels, size: Size) -> Pixels:
    """An image or a stack of frames at `size`, resampled as a processor with the torchvision backend does it."""
    from torchvision.transforms.v2 import functional

    planes = torch.from_numpy(pixels).movedim(-1, -3)
    return functional.resize(planes, list(size[::-1]), int(processor.resample)).movedim(-3, -1).numpy()


def layout_values(image_processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and deviation, of pixels from 0 to 1."""
    if not getattr(image_processor, "do_normalize", True):
        return (0.0,) * 3, (1.0,) * 3
    mean, std = (np.broadcast_to(v, 3).tolist() for v in (image_processor.image_mean, image_processor.image_std))
    return tuple(mean), tuple(std)


def side_of(size: Any, *names: str) -> int | None:
    """The first of `names` that a processor's size setting has, be it a dict or an object."""
    values = (size.get(name) if isinstance(size, dict) else getattr(size, name, None) for name in names)
    return next((int(value) for value in values if value), None)


def input_side(image_processor: Any) -> int:
    cropped = getattr(image_processor, "do_center_crop", False) and side_of(image_processor.crop_size, "height")
    side = cropped or side_of(image_processor.size, "height", "shortest_edge")
    if side is None:
        raise ConfigError(f"{type(image_processor).__name__} states no square input size. Use a ModelSpec.")
    return side

"""What the data pipeline needs to know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.tiling import Tiling

if TYPE_CHECKING:
    from lit_mm.batching import Batch


def joined(parts: Sequence[Pixels]) -> torch.Tensor:
    """The arrays end to end, flat. In a worker they go straight into shared memory, where the trainer reads them."""
    size = sum(part.size for part in parts)
    if torch.utils.data.get_worker_info() is None or torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        flat, start = np.empty(size, np.uint8), 0
        for part in parts:
            flat[start : start + part.size].reshape(part.shape)[...] = part
            start += part.size
        return torch.from_numpy(flat)
    storage = torch.UntypedStorage._new_shared(size)
    # Writing to the file takes half the time of writing to its mapping, which faults on every page.
    with open(storage._get_shared_fd(), "wb", closefd=False) as file:
        file.seek(0)  # torch has written a byte to it.
        for part in parts:
            file.write(np.ascontiguousarray(part).data)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass(frozen=True)
class PixelLayout:
    """How tiles are stored in a batch and handed to the model. It travels with every batch, so it stays small."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def stack(self, tiles: Sequence[Pixels]) -> torch.Tensor:
        """(tiles, 3, H, W), with channels last in memory so that filling it is a plain copy of rows."""
        return joined(tiles).view(len(tiles), *tiles[0].shape).permute(0, 3, 1, 2)

    def unstack(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> list[Pixels]:
        return list(images.permute(0, 2, 3, 1).numpy())

    def normalise(self, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        mean, std = (torch.tensor(values, device=images.device).view(3, 1, 1) for values in (self.mean, self.std))
        values = images.to(torch.float32, memory_format=torch.contiguous_format)
        return values.sub_(255 * mean).div_(255 * std).to(dtype)

    def inputs(self, batch: "Batch", text: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """The model's keyword arguments: those for the `text`, and those for the batch's images."""
        return text if batch.images is None else {**text, "pixel_values": batch.pixel_values(dtype)}


class Family:
    tokenizer: Any
    template: str | None
    """The model's own chat template."""
    image_token: str
    marker: str | None = None
    """What the template writes for an image, where that is not the image token."""
    layout: PixelLayout
    reserved: tuple[str, ...] = ()
    """Tokens of `image_text` that the tokenizer may not flag as special."""

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """`max_tiles` caps the grid; a thumbnail comes on top. None stands for the model's own limit."""
        raise NotImplementedError

    def image_text(self, tiling: Tiling) -> ImageText:
        raise NotImplementedError

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels] | None:
        """The tiles as the model's own processor makes them, or None where it has no say."""
        return None

    def process(self, tiles: Sequence[Pixels]) -> dict[str, torch.Tensor]:
        """Model inputs that cannot be made on the device from uint8 tiles."""
        return {}


def processed(image_processor: Any, image: Image.Image, **options: Any) -> list[Pixels]:
    """An image processor's tiles, before it scales and normalises them."""
    values = image_processor([image], do_rescale=False, do_normalize=False, return_tensors="pt", **options)
    tiles = values["pixel_values"].flatten(0, -4).float().round().clamp(0, 255).to(torch.uint8)
    return list(tiles.permute(0, 2, 3, 1).numpy())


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

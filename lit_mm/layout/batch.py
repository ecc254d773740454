"""The batch of a layout-to-image model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_mm.results import Skipped


@dataclass(frozen=True)
class Scene:
    """One sample of a layout batch, with the fields that `LayoutBatch` describes."""

    key: str
    image: Tensor
    caption: str
    categories: list[str]
    bbox: Tensor
    obbox: Tensor
    instances: Tensor
    references: list[str | None]
    masks: Tensor | None
    parallels: list[Tensor] | None
    max_objects: int | None


def _padded(tensors: Sequence[Tensor], length: int) -> Tensor:
    stacked = tensors[0].new_zeros(len(tensors), length, *tensors[0].shape[1:])
    for place, tensor in zip(stacked, tensors, strict=True):
        place[: len(tensor)] = tensor
    return stacked


class LayoutBatch:
    """A plain class, as `Batch` is. n is a sample's number of objects, and N `max_objects` or else the largest n."""

    image: Tensor
    """float32 (B, 3, H, W)."""
    caption: list[str]
    categories: list[list[str]]
    dataid: list[str]
    bbox: list[Tensor]
    """(n, 4) each, in fractions of the output."""
    obbox: list[Tensor]
    """(n, 8) each. A corner that is out of view lies outside 0 to 1."""
    instances: list[Tensor] | Tensor
    """A reference crop per object: (n, 3, S, S) each, or with `max_objects` one (B, N, 3, S, S)."""
    valid: Tensor
    """bool (B, N)."""
    references: list[list[str | None]]
    """The key of the sample that each crop is from. None, with a crop of zeros, where the category has none."""
    masks: Tensor | None
    """bool (B, N, H, W)."""
    parallels: list[list[Tensor]] | None
    """(3, H, W) each, normalised as `image` is."""
    keys: list[list[str]]
    weight: int
    """0 for a filler, which keeps ranks in step in evaluation."""
    skipped: Sequence[Skipped]
    truncated: Sequence[str] = ()

    def __init__(self, rows: Sequence[Sequence[Scene]], skipped: Sequence[Skipped] = ()) -> None:
        scenes = [scene for row in rows for scene in row]
        first, counts = scenes[0], torch.tensor([len(scene.categories) for scene in scenes])
        length = first.max_objects or int(counts.max())
        self.image = torch.stack([scene.image for scene in scenes])
        for name in ("caption", "categories", "bbox", "obbox", "references"):
            setattr(self, name, [getattr(scene, name) for scene in scenes])
        self.dataid = [scene.key.partition("/")[2] for scene in scenes]
        crops = [scene.instances for scene in scenes]
        self.instances = _padded(crops, length) if first.max_objects else crops
        self.valid = torch.arange(length) < counts[:, None]
        self.masks = None if first.masks is None else _padded([s.masks for s in scenes if s.masks is not None], length)
        self.parallels = None if first.parallels is None else [scene.parallels or [] for scene in scenes]
        self.keys = [[scene.key] if scene.key else [] for scene in scenes]
        self.weight, self.skipped = int(bool(first.key)), skipped

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "LayoutBatch":
        def each(value: Any) -> Any:
            return (
                change(value)
                if isinstance(value, Tensor)
                else list(map(each, value))
                if isinstance(value, list)
                else value
            )

        moved = copy.copy(self)
        vars(moved).update({name: each(value) for name, value in vars(self).items()})
        return moved

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "LayoutBatch":
        return self._mapped(lambda value: value.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "LayoutBatch":
        return self._mapped(Tensor.pin_memory)

    def __iter__(self) -> Iterator[Tensor]:
        """Lightning's `self.log` iterates a batch to learn its size."""
        yield self.image

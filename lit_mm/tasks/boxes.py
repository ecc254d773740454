"""Images with their boxes, for a detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from lit_mm.runtime.validation import Count, Flag, Text, checked
from lit_mm.samples import Size


@dataclass
@checked
class Boxes:
    """Images with boxes and class numbers, for a detector. Its entries give a `BoxBatch`, and need no processor."""

    categories: Sequence[str] = ()
    """The categories to use. Default: all of the entry's."""
    classes: Sequence[Text] = ()
    """The category of each class number. Default: those of the train entries in alphabetical order, and then any that
    only other entries have."""
    size: Count = 800
    """The shorter side of an image in the batch, in pixels."""
    max_size: Count | None = None
    """The most pixels along its longer side. Default: five thirds of `size`."""
    square: Flag = False
    """Stretch every image to `size` by `size`."""

    needs: ClassVar = ("objects",)
    metrics: ClassVar = ("map",)
    augmentation: ClassVar = "objects"
    takes_prompt: ClassVar = False
    batch_kind: ClassVar = "boxes"

    def input_size(self, size: Size) -> Size:
        """Rounded as transformers' processors for DETR do, so that an export sees the same."""
        if self.square:
            return self.size, self.size
        longest = self.max_size or self.size * 5 // 3
        factor = min(self.size / min(size), longest / max(size))
        short, long = max(1, round(factor * min(size))), max(1, int(factor * max(size) + 1e-6))
        return (short, long) if size[0] < size[1] else (long, short)

"""Images with plain captions, for contrastive training."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lit_mm.runtime.validation import Count, Flag, checked


@dataclass
@checked
class Contrastive:
    """Images with one caption each, as text. Its entries give a `CaptionBatch`, and need no processor."""

    size: Count = 224
    """The side of an image in the batch, in pixels."""
    fit: Literal["pad", "crop", "stretch"] = "crop"
    """How an image becomes a square: `crop`, `pad` or `stretch`."""
    split_lines: Flag = False
    """Treat each line of a caption as a caption of its own."""

    needs: ClassVar = ("captions",)
    takes_prompt: ClassVar = False
    batch_kind: ClassVar = "captions"

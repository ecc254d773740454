"""Read the text in the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, Literal

from numpy.random import Generator

from lit_mm.boxes import is_hidden
from lit_mm.conversation import Conversation, Picture, assistant, user
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Share, checked
from lit_mm.samples import Box, ImageRef, Sample, Word, hull
from lit_mm.sources.formats.words import donut_wrapper, from_text
from lit_mm.tasks.prompts import Prompted, default_prompts


@dataclass
@checked
class Reading(Prompted):
    """What the tasks that read a page share: it is never mirrored, and no word of the answer leaves the view."""

    style: Literal["document", "paragraph", "identity"] | None = None
    """The augmentation preset: `document`, `paragraph` or `identity`. Naming one turns it on."""

    framing: ClassVar = "identity"
    may_flip: ClassVar = False

    @property
    def augment(self) -> bool:
        return self.style is not None

    @property
    def augmentation(self) -> str:
        return self.style or "document"


def pages_in_view(sample: Sample, words: Sequence[Word], hidden: tuple[Box, ...]) -> list[Picture]:
    """All the sample's images. The `words` and the `hidden` regions are in the first."""
    first = Picture(sample.image, hidden, keep=(_text_region(sample.image, words),))
    return [first, *(Picture(page, keep=(_text_region(page, ()),)) for page in sample.images[1:])]


def _text_region(image: ImageRef, words: Sequence[Word]) -> Box:
    """The part of the image that holds the words; all of it when their places are not known."""
    width, height = image.size
    if not words or not all(word.box for word in words):
        return 0, 0, width, height
    x0, y0, x1, y1 = hull(tuple(value for word in words for value in word.box or ()))
    return max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)


@dataclass
@checked
class Ocr(Reading):
    """Read all the text in the image."""

    prompts: Sequence[str] = default_prompts()["ocr"]
    min_confidence: Share = 0.9
    """Words under this confidence are painted black and left out of the answer, as is any word that the paint
    covers."""
    keep_lines: bool = False
    """Join the lines of the answer by newlines, and not by spaces."""

    needs: ClassVar = ("words", "captions")
    metrics: ClassVar = ("cer", "wer")
    prompt_list: ClassVar = "ocr"

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        words = sample.words or from_text(_unwrapped("\n".join(sample.captions)))
        unsure = [word for word in words if word.confidence is not None and word.confidence < self.min_confidence]
        hidden = (*sample.hidden, *(word.box for word in unsure if word.box))
        kept = [word for word in words if word.text and word not in unsure and not is_hidden(word.box, hidden)]
        lines = [" ".join(word.text for word in line) for _, line in groupby(kept, lambda word: word.line)]
        return Conversation(
            user(*pages_in_view(sample, kept, hidden), pick(rng, self.prompts)),
            assistant(("\n" if self.keep_lines else " ").join(lines)),
        )


def _unwrapped(text: str) -> str:
    content = donut_wrapper(text) or {}
    inner = content.get("gt_parse", content)
    return str(inner.get("text_sequence", text)) if isinstance(inner, dict) else text

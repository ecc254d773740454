"""Describe the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, user
from lit_mm.runtime.seeding import pick
from lit_mm.samples import Sample
from lit_mm.tasks.pages import first_document
from lit_mm.tasks.prompts import Prompted, default_prompts


def captions_of(sample: Sample, split_lines: bool) -> list[str]:
    """The captions that are not empty, or else one empty one, which makes a bad sample except in prediction."""
    texts = [line for text in sample.captions for line in text.splitlines()] if split_lines else sample.captions
    return [text.strip() for text in texts if text.strip()] or [""]


@dataclass
class Caption(Prompted):
    """Describe the image. Each visit draws one caption and one prompt; in evaluation every caption counts as right."""

    prompts: Sequence[str] = default_prompts()["caption"]
    split_lines: bool = False
    """Treat each line of a caption as a caption of its own."""

    needs: ClassVar[tuple[str, ...]] = ("captions",)
    metrics: ClassVar = ("cider", "bleu4", "rouge_l")
    prompt_list: ClassVar = "caption"

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        captions = captions_of(sample, self.split_lines)
        asked = user(*first_document(sample), pick(rng, self.prompts))
        return Conversation(asked, assistant(pick(rng, captions)), references=captions)

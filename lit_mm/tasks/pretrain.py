"""LLaVA's alignment stage."""

from dataclasses import dataclass, replace
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, user
from lit_mm.errors import BadSample, warn
from lit_mm.runtime.seeding import pick
from lit_mm.samples import Sample
from lit_mm.tasks.caption import Caption, captions_of
from lit_mm.tasks.pages import first_document, pictures_by_marker


@dataclass
class Pretrain(Caption):
    """Learn captions without a prompt: the image, a newline, the caption and the end token.

    It also takes chats of one turn: the answer is the caption, and the question is thrown away.
    """

    chat_format: bool = False
    """Put a drawn prompt and the chat template around it."""

    needs: ClassVar = ("captions", "turns")
    prompt_list: ClassVar = "pretrain"

    @property
    def template(self) -> str | None:
        return None if self.chat_format else "plain"

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        if not sample.captions:
            answers = tuple(turn.text for turn in sample.turns if turn.role == "assistant")
            if len(answers) > 1 or len(pictures_by_marker(sample)) > 1:
                raise BadSample(
                    f"pretrain takes one image and one answer, not {len(sample.images)} and {len(answers)}."
                )
            if any(turn.calls or not turn.loss for turn in sample.turns if turn.role == "assistant"):
                raise BadSample("its answer calls a tool or is marked as not to be trained on, so it is no caption.")
            if any(turn.reasoning for turn in sample.turns):
                warn("pretrain trains on an answer without its reasoning. The task `chat` trains on both.")
            sample = replace(sample, captions=answers)
        if self.chat_format:
            return super().__call__(sample, rng)
        captions = captions_of(sample, self.split_lines)
        return Conversation(user(*first_document(sample)), assistant(pick(rng, captions)), references=captions)

"""Answer a question about the image, in free words or by the letter of an option."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from lit_mm.conversation import Conversation, Part, Picture, assistant, picture_of, user
from lit_mm.errors import BadSample, check_flag, check_text
from lit_mm.samples import Sample
from lit_mm.tasks.choices import are_listed_in, are_only_letters, is_sequence, may_shuffle

_MARKER = "<image>"


@dataclass
class Vqa:
    """Answer a question. Each visit draws one answer, in proportion to its weight; evaluation gets them all.

    A question with options lists them by letter, and its answer is the right letter, or all of them: "A, C". An
    answer that puts options in an order keeps it: "C, A, B".
    """

    instruction: str = ""
    """Follows the question on a line of its own, such as a request for a short answer."""
    shuffle_options: bool = False
    """Give the options a new order at each visit in training, unless they refer to each other or to their place."""
    stage: str = "train"

    needs: ClassVar = ("answers",)
    metrics: ClassVar = ("accuracy",)

    def __post_init__(self) -> None:
        check_text("instruction", self.instruction)
        check_flag("shuffle_options", self.shuffle_options)

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        question = sample.question or ""
        if not sample.options and not question.replace(_MARKER, "").strip():
            raise BadSample("the question is empty.")
        hint = sample.hint and f"Hint: {sample.hint}"
        asked, hinted, *options = _with_pictures(sample, [question, hint, *sample.options])
        if not options:
            answers = [answer for answer in sample.answers if answer.text and answer.weight > 0]
            bounds = np.cumsum([answer.weight for answer in answers])
            drawn = answers[int(bounds.searchsorted(rng.random() * bounds[-1]))].text if answers else ""
            prompt = _joined([asked, hinted, [self.instruction]])
            return Conversation(user(*prompt), assistant(drawn), references=answers)

        order = list(range(len(options)))
        if self.shuffle_options and self.stage == "train" and may_shuffle(f"{question}\n{hint}", sample.options):
            rng.shuffle(order)
        lettered = dict(zip(ascii_uppercase, order, strict=False))
        listing: list[list[Part]] = [[f"{letter}. ", *options[index]] for letter, index in lettered.items()]
        if are_only_letters(sample.options):
            listing = [[f"Options: {', '.join(lettered)}"]]
        elif are_listed_in(question, sample.options):
            listing = []
        letters = [ascii_uppercase[order.index(index)] for index in sample.correct]
        label = ", ".join(letters if is_sequence(question, sample.options, sample.correct) else sorted(letters))
        return Conversation(
            user(*_joined([asked, hinted, *listing, [self.instruction]])),
            assistant(label),
            references=[label] if label else [],
            options=[sample.options[index] for index in order],
        )


def _with_pictures(sample: Sample, texts: Sequence[str]) -> list[list[Part]]:
    """Each text with the next image at each marker. A lone marker takes all images, and with none they go first."""
    pictures = [picture_of(sample), *map(Picture, sample.images[1:])] if sample.images else []
    markers = sum(text.count(_MARKER) for text in texts)
    if markers not in (0, len(pictures)) and not (markers == 1 and pictures):
        raise BadSample(f"the text has {markers} {_MARKER} markers, and the record has {len(pictures)} images.")
    groups = iter([pictures] if markers == 1 else [[picture] for picture in pictures])
    lines: list[list[Part]] = []
    for text in texts:
        first, *rest = re.split(rf"^{_MARKER}\s*|\n?{_MARKER}\n?", text)
        lines.append([first, *(part for piece in rest for part in (*next(groups), piece))])
    if not markers:
        lines[0] = [*pictures, *lines[0]]
    return lines


def _joined(lines: Sequence[Sequence[Part]]) -> list[Part]:
    """The lines that are not empty, with text that is not parted by a picture as one piece."""
    parts: list[Part] = []
    for line in lines:
        filled = [part for part in line if part != ""]
        for part in ["\n", *filled] if parts and filled else filled:
            if parts and isinstance(part, str) and isinstance(last := parts[-1], str):
                parts[-1] = last + part
            else:
                parts.append(part)
    return parts

"""Answer a question about the image, in free words or by the letter of an option."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from lit_mm.conversation import Conversation, Part, assistant, user
from lit_mm.errors import BadSample
from lit_mm.runtime.validation import Flag, Text, checked
from lit_mm.samples import Sample
from lit_mm.tasks.pages import pictures_by_marker

_MARKER = "<image>"
_REFERS = re.compile(
    r"(?i:\b(above|below|previous|preceding|foregoing|aforementioned|former|latter)\b"
    r"|\b(all|none|both|neither|either|any) (of (these|those|them|the (options|choices|answers|others))|are|is)\b"
    r"|^(both|neither|all|none)\W*$|\b(options?|choices?|answers?) \(?([a-h]|\d)\b"
    r"|\b(first|second|third|last|other) (two |three )?(option|choice|answer)s?\b"
    r"|\b[a-h]\)?(,| and| or| nor| ?[&+/]) ?\(?[b-h]\b)"
    r"|\([A-H]\)|\b[A-H]\)?(,| and| or| nor) \(?[A-H]\b|\b([Oo]nly|[Bb]oth|[Nn]ot|as) [A-H]\b|\b[A-H] only\b|以上|上述"
)
_NAMES_AN_OPTION = re.compile(r"\b(?i:options?|choices?) \(?[A-H]\b|\([A-H]\)")
_ASKS_FOR_ORDER = re.compile(r"\b((re)?(order|arrange)|sequence|sort|rank|chronolog)|排序|顺序", re.IGNORECASE)


@dataclass
@checked
class Vqa:
    """Answer a question. Each visit draws one answer, in proportion to its weight; evaluation gets them all.

    A question with options lists them by letter, and its answer is the right letter, or all of them: "A, C". An
    answer that puts options in an order keeps it: "C, A, B".
    """

    instruction: Text = ""
    """Follows the question on a line of its own, such as a request for a short answer."""
    shuffle_options: Flag = False
    """Give the options a new order at each visit in training, unless they refer to each other or to their place."""
    stage: str = "train"
    question_prefix: Text = ""
    """Stands before each question, as PaliGemma's `answer en ` does. A command, without `?` or options, gets none."""

    needs: ClassVar = ("answers",)
    metrics: ClassVar = ("accuracy",)

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        question = sample.question or ""
        if not sample.options and not question.replace(_MARKER, "").strip():
            raise BadSample("the question is empty.")
        is_question = bool(sample.options) or "?" in question or "\N{FULLWIDTH QUESTION MARK}" in question
        if is_question and self.question_prefix.split()[:1] != question.replace(_MARKER, "").split()[:1]:
            question = self.question_prefix + question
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
    markers = sum(text.count(_MARKER) for text in texts)
    by_marker = pictures_by_marker(sample, markers)
    pictures = [picture for group in by_marker for picture in group]
    if markers not in (0, len(by_marker)) and not (markers == 1 and pictures):
        raise BadSample(f"the text has {markers} {_MARKER} markers, and the record has {len(pictures)} images.")
    groups = iter([pictures] if markers == 1 else by_marker)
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


def is_sequence(question: str, options: Sequence[str], correct: Sequence[int]) -> bool:
    """Whether the order of the right options may be part of the answer."""
    return list(correct) != sorted(correct) or len(correct) == len(options) or bool(_ASKS_FOR_ORDER.search(question))


def are_only_letters(options: Sequence[str]) -> bool:
    """Whether each option is its own letter, as where the picture shows the choices."""
    return list(options) == list(ascii_uppercase[: len(options)])


def are_listed_in(question: str, options: Sequence[str]) -> bool:
    return all(
        option in question and re.search(rf"\b{letter}[.):]\s*{re.escape(option)}", question)
        for letter, option in zip(ascii_uppercase, options, strict=False)
    )


def may_shuffle(question: str, options: Sequence[str]) -> bool:
    """False where an option or the question speaks of options by their letter or their place."""
    letters = all(re.fullmatch(r"\(?[A-Za-z]\)?", option) for option in options)
    # A second mention of an image is by its place among the images, which shuffling would change.
    counts_images = any("<image>" in option for option in options) and any(
        re.search(r"\bimage \d", text, re.IGNORECASE) for text in (question, *options)
    )
    refers = any(map(_REFERS.search, options)) or _NAMES_AN_OPTION.search(question)
    return not (letters or counts_images or refers or are_listed_in(question, options))

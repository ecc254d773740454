"""Answer a question about the image."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, user
from lit_mm.errors import BadSample
from lit_mm.samples import Sample


@dataclass
class Vqa:
    """One answer is drawn per visit, in proportion to its weight; evaluation gets them all."""

    instruction: str = ""
    """Follows the question on a line of its own, such as a request for a short answer."""

    needs: ClassVar = ("answers",)
    metrics: ClassVar = ("accuracy",)

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        question = re.sub(r"^<image>\s*|\n<image>$", "", sample.question or "")
        if not question:
            raise BadSample("the question is empty.")
        answers = [answer for answer in sample.answers if answer.text and answer.weight > 0]
        bounds = np.cumsum([answer.weight for answer in answers])
        drawn = answers[int(bounds.searchsorted(rng.random() * bounds[-1]))].text if answers else ""
        prompt = f"{question}\n{self.instruction}" if self.instruction else question
        return Conversation(user(*sample.images, prompt), assistant(drawn), references=answers)

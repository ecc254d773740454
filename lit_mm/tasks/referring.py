"""Referring expressions, both ways: `rec` finds the box of a phrase, and `reg` the phrase of a box."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Boxes, Conversation, assistant, picture_of, user
from lit_mm.errors import BadSample
from lit_mm.runtime.seeding import pick
from lit_mm.samples import Object, Sample
from lit_mm.tasks.prompts import Prompted, default_prompts


def referents(sample: Sample) -> list[tuple[Object, tuple[str, ...]]]:
    """The objects with phrases of their own, or else those that are known to be alone in their category."""
    objects = [item for item in sample.objects if not item.ignored]
    counts = Counter(item.category for item in objects)
    alone = sample.checked_for(name for name, count in counts.items() if name and count == 1)
    named = [(item, item.phrases) for item in objects if item.phrases]
    return named or [(item, (f"the {item.category}",)) for item in objects if item.category in alone]


def each_expression(sample: Sample) -> list[Sample]:
    """A copy of the sample for each phrase of each referent, with that alone."""
    pairs = ((item, phrase) for item, phrases in referents(sample) for phrase in phrases)
    return [replace(sample, objects=(replace(item, phrases=(phrase,)),)) for item, phrase in pairs]


def _draw(sample: Sample, rng: Generator) -> tuple[Object, tuple[str, ...]]:
    if not (found := referents(sample)):
        raise BadSample("no object has a phrase, or is the only one of its category.")
    return pick(rng, found)


@dataclass
class _Referring(Prompted):
    prompts: Sequence[str]
    oriented: bool = False
    """Write a box as the four corners of an oriented box."""

    needs: ClassVar = ("objects",)
    augmentation: ClassVar = "objects"

    def usable(self, sample: Sample) -> bool:
        return bool(referents(sample))


@dataclass
class Rec(_Referring):
    """Referring expression comprehension: given a phrase, answer with its object's box.

    Without phrases, a category that has one instance in the image serves, and images that have none are left out.
    """

    prompts: Sequence[str] = default_prompts()["rec"]

    metrics: ClassVar = ("iou_accuracy",)
    prompt_list: ClassVar = "rec"
    slot: ClassVar = "phrase"

    def each_question(self, sample: Sample) -> list[Sample]:
        return each_expression(sample)

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        item, phrases = _draw(sample, rng)
        return Conversation(
            user(picture_of(sample), pick(rng, self.prompts).replace("{phrase}", pick(rng, phrases))),
            assistant(Boxes((item,), self.oriented)),
            objects=[item],
            categories=[item.category],
        )


@dataclass
class Reg(_Referring):
    """Referring expression generation: given a box, answer with its object's phrase. It finds phrases as `rec` does."""

    prompts: Sequence[str] = default_prompts()["reg"]

    metrics: ClassVar = ("exact_match",)
    prompt_list: ClassVar = "reg"
    slot: ClassVar = "box"

    def each_question(self, sample: Sample) -> list[Sample]:
        return [replace(sample, objects=(replace(item, phrases=phrases),)) for item, phrases in referents(sample)]

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        item, phrases = _draw(sample, rng)
        before, _, after = pick(rng, self.prompts).partition("{box}")
        return Conversation(
            user(picture_of(sample), before, Boxes((item,), self.oriented), after),
            assistant(pick(rng, phrases)),
            references=phrases,
            categories=[item.category],
        )

"""Locate objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, Listing, assistant, picture_of, user
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Count, Flag, Share, Text, checked
from lit_mm.samples import Object, Sample
from lit_mm.tasks.prompts import Prompted, default_prompts

_MOST_NAMED = 200
"""A longer list of categories would crowd the image out of the prompt."""


def absent_from(sample: Sample, known: Sequence[str]) -> list[str]:
    present = sample.present
    return [name for name in sample.checked_for(known) if name not in present]


def draw_categories(sample: Sample, known: Sequence[str], rng: Generator, absent: float, most: int = 1) -> list[str]:
    """Categories to ask about: some that have an object to list or, with the chance `absent`, one that is not there."""
    present = sorted({item.category for item in sample.objects if not item.ignored} & set(known))
    missing = absent_from(sample, known)
    if missing and (not present or rng.random() < absent):
        return [pick(rng, missing)]
    return [present[index] for index in rng.permutation(len(present))[: rng.integers(most) + 1]]


def listing_of(sample: Sample, asked: Sequence[str], *, oriented: bool, labelled: bool = True) -> Listing:
    objects = tuple(item for item in sample.objects if item.category in asked and not item.ignored)
    return Listing(objects, oriented, labelled, frozenset(asked).difference(sample.checked_for(asked)))


def truth_of(sample: Sample, asked: Sequence[str]) -> list[Object]:
    return [item for item in sample.objects if item.category in asked or item.is_blind_spot]


@dataclass
@checked
class Detection(Prompted):
    """List objects with their boxes. Evaluation names all categories. Training names all, a few or none.

    Crowd and difficult objects are left out of the answer, and ignored in scoring. A list's end has a loss only if the
    image was checked for all that is asked.
    """

    prompts: Sequence[str] = default_prompts()["detection"]
    """Those with `{categories}` name categories; the others ask for everything."""
    categories: Sequence[str] = ()
    """The categories to find. Default: all of the dataset's."""
    named: Share = 0.5
    """The share of training questions that name only a few categories. With 0, no question names any."""
    absent: Share = 0.2
    """The share of those questions that name a category that is not in the image."""
    max_named: Count = 3
    """The most categories that such a question names."""
    oriented: bool = False
    """Answer with the four corners of an oriented box."""
    stage: str = "train"
    separator: Text = ", "
    """What stands between the names in a prompt."""
    name_all: Flag = True
    """False names no categories where all are meant: neither in evaluation nor in training."""

    needs: ClassVar = ("objects",)
    metrics: ClassVar = ("map",)
    augmentation: ClassVar = "objects"
    prompt_list: ClassVar = "detection"

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        naming = [prompt for prompt in self.prompts if "{categories}" in prompt]
        general = [prompt for prompt in self.prompts if prompt not in naming]
        few = []
        if self.stage == "train" and naming and rng.random() < self.named:
            few = draw_categories(sample, self.categories, rng, self.absent, self.max_named)
        asked = few or self._all_for(sample)
        names_all = self.name_all and self.named > 0 and 0 < len(asked) <= _MOST_NAMED
        if few or (names_all and self.stage != "train"):
            prompt = pick(rng, naming or general)
        else:
            prompt = pick(rng, self.prompts if names_all else general or naming)
        covered = asked
        if prompt not in naming:  # "All objects" also covers those that have no box to list, whatever their category.
            covered = [*(few or self.categories), *sample.incomplete, *(item.category for item in sample.unlisted)]
        return Conversation(
            user(picture_of(sample), prompt.replace("{categories}", self.separator.join(asked))),
            assistant(listing_of(sample, covered, oriented=self.oriented)),
            objects=truth_of(sample, asked),
            categories=asked if prompt in naming else few or self.categories,
        )

    def _all_for(self, sample: Sample) -> list[str]:
        """Where only some categories were looked for, a question that named the others could never end its list."""
        if sample.absent is None or self.stage == "predict":
            return list(self.categories)
        looked_for = sample.present.union(sample.absent)
        return [name for name in self.categories if name in looked_for] or list(self.categories)

"""Find a category that is shown by example."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, picture_of, user
from lit_mm.errors import BadSample
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Share, checked
from lit_mm.samples import Sample
from lit_mm.tasks.detection import draw_categories, listing_of
from lit_mm.tasks.episodes import Episodes
from lit_mm.tasks.prompts import default_prompts


@dataclass
@checked
class FewshotDetection(Episodes):
    """Reference crops of a category, then the query image; the answer is its boxes, or that there are none."""

    prompts: Sequence[str] = default_prompts()["fewshot_detection"]
    absent: Share = 0.2
    """The share of training questions about a category that is not in the image. Evaluation asks about each category
    that is there and, unless this is 0, about one that is not."""
    oriented: bool = False
    """Answer with the four corners of an oriented box."""

    metrics: ClassVar = ("map",)
    augmentation: ClassVar = "objects"
    prompt_list: ClassVar = "fewshot_detection"

    def each_question(self, sample: Sample) -> list[Sample]:
        there = {item.category for item in (*sample.objects, *sample.unlisted)}
        present = {item.category for item in sample.objects if not item.ignored} & set(self.categories)
        questions = [_listing_only(sample, name) for name in sorted(present)]
        return [*questions, _listing_only(sample, None)] if self.absent and set(self.categories) - there else questions

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        # The question is drawn before the references, so that it does not depend on how many there are.
        asked = draw_categories(sample, self.categories, rng, self.absent if self.stage == "train" else 0)
        if not asked:
            raise BadSample("the image has no category that can be asked about.")
        (label,), prompt = self.labels(asked, rng), pick(rng, self.prompts)
        crops = self.crops(pick(rng, self.categories) if self.shuffle_references else asked[0], sample, rng)
        return Conversation(
            user(
                *crops,
                f"Examples of {label}." if crops else "",
                picture_of(sample),
                prompt.replace("{category}", label),
            ),
            assistant(listing_of(sample, asked, oriented=self.oriented, labelled=False)),
            objects=[item for item in sample.objects if item.category in asked],
            categories=asked,
        )


def _listing_only(sample: Sample, category: str | None) -> Sample:
    own = tuple(item for item in sample.objects if item.category == category)
    others = (item for item in sample.objects if item.category != category)
    return replace(sample, objects=own, unlisted=(*sample.unlisted, *others))

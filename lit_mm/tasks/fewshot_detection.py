"""Find a category that is shown by example."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, picture_of, user
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Share, checked
from lit_mm.samples import Sample
from lit_mm.tasks.detection import absent_from, draw_categories, listing_of, truth_of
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
        present = {item.category for item in sample.objects if not item.ignored} & set(self.categories)
        questions = [_listing_only(sample, name) for name in sorted(present)]
        if self.absent and absent_from(sample, self.categories):
            questions.append(_listing_only(sample, None))
        return questions

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        # The question is drawn before the references, so that it does not depend on how many there are.
        asked = draw_categories(sample, self.categories, rng, self.absent if self.stage == "train" else 0)
        asked = asked or [pick(rng, self.categories)]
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
            objects=truth_of(sample, asked),
            categories=asked,
        )


def _listing_only(sample: Sample, category: str | None) -> Sample:
    own = tuple(item for item in sample.objects if item.category == category or item.is_blind_spot)
    others = (item for item in sample.objects if item.category != category and not item.is_blind_spot)
    return replace(sample, objects=own, unlisted=(*sample.unlisted, *others))

"""N-way, K-shot episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from annotated_types import Ge
from numpy.random import Generator

from lit_mm.conversation import Conversation, Part, Picture, assistant, user
from lit_mm.errors import BadSample
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import checked
from lit_mm.samples import Object, Sample
from lit_mm.tasks.episodes import Episodes
from lit_mm.tasks.prompts import default_prompts


@dataclass
@checked
class FewshotClassification(Episodes):
    """Labelled crops of `n_way` categories in a drawn order, then a query crop; the answer is its label."""

    prompts: Sequence[str] = default_prompts()["fewshot_classification"]
    n_way: Annotated[int, Ge(2)] = 5
    """How many categories a prompt shows, if there are that many. A novel query gets novel rivals first, and a base
    query base ones."""

    metrics: ClassVar = ("accuracy",)
    prompt_list: ClassVar = "fewshot_classification"

    def _queries(self, sample: Sample) -> list[Object]:
        return [item for item in sample.objects if not item.ignored and item.category in self.categories]

    def usable(self, sample: Sample) -> bool:
        return self.stage == "predict" or bool(self._queries(sample))

    def each_question(self, sample: Sample) -> list[Sample]:
        return [replace(sample, objects=(item,)) for item in self._queries(sample)]

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        queries = self._queries(sample)
        if not queries and self.stage != "predict":
            raise BadSample("the image has no object to classify.")
        query = pick(rng, queries) if queries else Object("")
        novel = self.references.novel
        drawn = [self.categories[index] for index in rng.permutation(len(self.categories))]
        drawn.sort(
            key=lambda name: (name != query.category, (name in novel) != (query.category in novel or not queries))
        )
        ways = [drawn[index] for index in rng.permutation(min(self.n_way, len(drawn)))]
        labels, prompt = self.labels(ways, rng), pick(rng, self.prompts)
        labels = sorted(labels) if self.anonymous else labels  # As in a multiple-choice question; `ways` is shuffled.
        shown = [ways[index] for index in rng.permutation(len(ways))] if self.shuffle_references else ways
        parts: list[Part] = []
        for category, label in zip(shown, labels, strict=True):
            parts += [f"\n{label}" if parts else label, *self.crops(category, sample, rng)]
        return Conversation(
            user(*parts, f"\n{prompt}", Picture(sample.image, sample.hidden, crop=query)),
            assistant(labels[ways.index(query.category)] if queries else ""),
            categories=[query.category] if queries else [],
        )

"""What the few-shot tasks share: labels, and reference crops to put in the prompt."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from numpy.random import Generator

from lit_mm.conversation import Picture
from lit_mm.errors import ConfigError
from lit_mm.fewshot.references import ReferenceTable
from lit_mm.runtime.validation import Count, checked
from lit_mm.samples import Sample
from lit_mm.tasks.prompts import Prompted


@dataclass
@checked
class Episodes(Prompted):
    references: ReferenceTable = field(repr=False)
    categories: Sequence[str] = ()
    """The categories to ask about. Default: all of the dataset's."""
    n_references: Count | Literal["k"] = 1
    """The most crops per category in a prompt, one tile each. `k` stands for the few-shot phase's `k_shot`."""
    anonymous: bool = False
    """Swap category names for letters drawn per episode, so that the model has to look at the references."""
    shuffle_references: bool = False
    """A control: show crops of a category drawn by chance. A model that uses its references then scores at chance."""
    stage: str = "train"

    needs: ClassVar = ("objects",)
    must_fit: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_references == "k" and self.references.k_shot is None:
            raise ConfigError("n_references=k needs a few-shot phase. Set `fewshot`, or give a number.")
        if not self.references.categories:
            raise ConfigError("references come from training data only. Add a train entry that has categories.")

    def labels(self, categories: Sequence[str], rng: Generator) -> list[str]:
        if not self.anonymous:
            return list(categories)
        letters = string.ascii_uppercase
        names = [letters[n % 26] + (str(n // 26) if n >= 26 else "") for n in range(max(len(categories), 2))]
        return [names[index] for index in rng.permutation(len(names))[: len(categories)]]

    def _count(self, category: str) -> int:
        """A training query may be a shot, and is then no reference. One crop fewer would give the answer away."""
        wanted = (self.references.k_shot or 0) if self.n_references == "k" else self.n_references
        if self.stage == "train" and category in self.references:
            return min(wanted, max(1, self.references[category].always_left))
        return wanted

    def crops(self, category: str, query: Sample, rng: Generator) -> list[Picture]:
        """From other images than the query. Where that is the only shot, its crop is varied so as to be no copy."""
        drawn = self.references.draw(category, self._count(category), rng, avoid=query.image)
        return [Picture(item.image, item.hidden, crop=item.object, vary=item.is_of(query.image)) for item in drawn]

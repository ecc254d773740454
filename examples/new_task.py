"""A task of your own: count the objects of a category, on any detection dataset.

python train.py instances.json data.task=examples.new_task.Count
"""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, user
from lit_mm.samples import Sample


@dataclass
class Count:
    categories: Sequence[str]
    """Handed over by lit_mm, as the constructor has this parameter."""

    needs = ("objects",)
    metrics = ("exact_match",)

    def usable(self, sample: Sample) -> bool:
        return bool(sample.checked_for(self.categories))

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        checked = sample.checked_for(self.categories)  # Beside a crowd, say, nobody knows the count.
        category = str(rng.choice([item.category for item in sample.objects if item.category in checked] or checked))
        count = sum(item.category == category for item in sample.objects)
        return Conversation(user(sample.image, f"How many of {category}?"), assistant(str(count)))

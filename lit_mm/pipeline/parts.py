"""A dataset that visits a sample once for each of its parts: its questions, or the windows of its image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from lit_mm.pipeline.datasets import Dataset
from lit_mm.samples import Sample
from lit_mm.stream.selection import Rows
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.traits import traits_of


@dataclass(frozen=True, kw_only=True)
class PartsDataset(Dataset):
    """Its `rows` repeat a sample for each part. With the `mark` q, their keys are `KEY#q1`, `KEY#q2` and so on."""

    mark: str
    part: Callable[[Sample, int], Sample]
    places: Rows
    """For each of `rows`, the number of its part from 1, or 0 for a sample that is visited as it is."""
    sizes: Rows | None = None
    """How long each part's answer is, in any unit. By default it counts as long as its sample's."""
    _latest: dict[int, Sample] = field(default_factory=dict, init=False, repr=False, compare=False)
    """By its row. A sample with a thousand boxes takes longer to read than one of its parts takes to load."""

    @classmethod
    def of(
        cls, dataset: Dataset, mark: str, part: Callable[[Sample, int], Sample], places: Sequence[Sequence[int]]
    ) -> "PartsDataset":
        """`places` has the numbers of the parts to visit, for each sample."""
        kept = {item.name: getattr(dataset, item.name) for item in fields(dataset)}
        kept["rows"] = np.repeat(dataset.rows, list(map(len, places)))
        return cls(**kept, mark=mark, part=part, places=np.array([at for own in places for at in own], np.int64))

    def answer_sizes(self) -> Rows:
        return super().answer_sizes() if self.sizes is None else self.sizes

    def key(self, number: int) -> str:
        place = self.places[number]
        return super().key(number) + (f"#{self.mark}{place}" if place else "")

    def __getitem__(self, number: int) -> Sample:
        row, place = int(self.rows[number]), int(self.places[number])
        if (sample := self._latest.get(row)) is None:
            self._latest.clear()
            sample = self._latest[row] = super().__getitem__(number)
        return replace(self.part(sample, place), key=f"{sample.key}#{self.mark}{place}") if place else sample


def _question(questions: Callable[[Sample], Sequence[Sample]], sample: Sample, place: int) -> Sample:
    return questions(sample)[place - 1]


def with_every_question(dataset: Dataset, task: object) -> Dataset:
    """The dataset as evaluation visits it. A chat without metrics stays whole, as its loss covers all its answers."""
    traits = traits_of(task)
    questions = traits.each_question
    is_plain_chat = isinstance(task, Chat) and traits.batch_kind == "conversation"
    if dataset.stage == "train" or questions is None or (is_plain_chat and not dataset.config.metrics):
        return dataset
    counts = (len(questions(sample)) for sample in dataset.unmeasured())
    places = [range(1, count + 1) if count > 1 else (0,) for count in counts]
    return PartsDataset.of(dataset, "q", partial(_question, questions), places)

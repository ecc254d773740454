"""Outside training, a sample that holds several questions is visited once for each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from lit_mm.pipeline.datasets import Dataset
from lit_mm.samples import Sample
from lit_mm.stream.selection import Rows
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.traits import traits_of


@dataclass(frozen=True, kw_only=True)
class QuestionDataset(Dataset):
    """A dataset whose `rows` repeat a sample for each of its questions. Their keys are `KEY#q1`, `KEY#q2` and so on."""

    questions: Callable[[Sample], Sequence[Sample]]
    places: Rows
    """For each of `rows`, the number of its question from 1, or 0 for a sample that is asked as it is."""

    def key(self, number: int) -> str:
        place = self.places[number]
        return super().key(number) + (f"#q{place}" if place else "")

    def __getitem__(self, number: int) -> Sample:
        sample, place = super().__getitem__(number), int(self.places[number])
        return replace(self.questions(sample)[place - 1], key=f"{sample.key}#q{place}") if place else sample


def with_every_question(dataset: Dataset, task: object) -> Dataset:
    """The dataset as evaluation visits it. A chat without metrics stays whole, as its loss covers all its answers."""
    traits = traits_of(task)
    questions = traits.each_question
    is_plain_chat = isinstance(task, Chat) and traits.batch_kind == "conversation"
    if dataset.stage == "train" or questions is None or (is_plain_chat and not dataset.config.metrics):
        return dataset
    rows, places = list[int](), list[int]()
    for row in dataset.rows.tolist():
        sample = dataset.index[row]
        count = len(questions(dataset.adjust(sample) if dataset.adjust else sample))
        rows += [row] * max(count, 1)
        places += range(1, count + 1) if count > 1 else [0]
    kept = {item.name: getattr(dataset, item.name) for item in fields(dataset) if item.name != "rows"}
    return QuestionDataset(
        **kept, rows=np.array(rows, np.int64), questions=questions, places=np.array(places, np.int64)
    )

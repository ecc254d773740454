"""Outside training, a sample that holds several questions is visited once for each of them."""

from collections.abc import Callable, Sequence
from functools import partial

from lit_mm.pipeline.datasets import Dataset
from lit_mm.pipeline.parts import PartsDataset
from lit_mm.samples import Sample
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.traits import traits_of


def _question(questions: Callable[[Sample], Sequence[Sample]], sample: Sample, place: int) -> Sample:
    return questions(sample)[place - 1]


def with_every_question(dataset: Dataset, task: object) -> Dataset:
    """The dataset as evaluation visits it. A chat without metrics stays whole, as its loss covers all its answers."""
    traits = traits_of(task)
    questions = traits.each_question
    is_plain_chat = isinstance(task, Chat) and traits.batch_kind == "conversation"
    if dataset.stage == "train" or questions is None or (is_plain_chat and not dataset.config.metrics):
        return dataset
    samples = (dataset.index[row] for row in dataset.rows.tolist())
    counts = (len(questions(dataset.adjust(sample) if dataset.adjust else sample)) for sample in samples)
    places = [range(1, count + 1) if count > 1 else (0,) for count in counts]
    return PartsDataset.of(dataset, "q", partial(_question, questions), places)

"""The questions that a sample is reviewed by. Training draws one label per visit; a review asks about each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.batches.producer import Visit
from lit_mm.conversation import Conversation
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import Sample
from lit_mm.tasks.caption import Caption, captions_of
from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.tasks.fewshot_detection import FewshotDetection
from lit_mm.tasks.preference import Preference
from lit_mm.tasks.referring import Rec, Reg, referents
from lit_mm.tasks.vqa import Vqa

_MOST_DRAWS = 64


@dataclass(frozen=True, slots=True)
class Question:
    """One sequence for the model."""

    rounds: tuple[PlannedConversation, ...]
    """The conversation up to each answer that carries a loss. The last is the whole of it."""

    @property
    def whole(self) -> PlannedConversation:
        return self.rounds[-1]


def questions_of(producer: ConversationProducer, visit: Visit, every_label: bool) -> list[Question]:
    """Without `every_label`, the one question that evaluation asks."""
    samples = list(one_label_each(producer.setup.task, visit.sample)) if every_label else []
    plans = [_plan(producer, replace(visit, sample=sample)) for sample in samples] or [producer.plan(visit)]
    return [Question((*_earlier_rounds(producer, planned), planned)) for planned in plans]


def one_label_each(task: object, sample: Sample) -> Iterator[Sample]:
    """Copies of the sample that leave the task no choice of label. None for a task that always gives all."""
    if isinstance(task, Caption) and sample.captions:
        for caption in dict.fromkeys(captions_of(sample, task.split_lines)):
            yield replace(sample, captions=(caption,))
    elif isinstance(task, Vqa) and not sample.options:
        for answer in {answer.text: answer for answer in sample.answers if answer.text and answer.weight > 0}.values():
            yield replace(sample, answers=(answer,))
    elif isinstance(task, Preference) and not sample.turns:
        for caption, negative in zip(sample.captions, sample.rejected, strict=False):
            if negative.text:
                yield replace(sample, captions=(caption,), rejected=(negative,))
    elif isinstance(task, Rec | Reg):
        for item, phrases in referents(sample):
            yield from (replace(sample, objects=(replace(item, phrases=(phrase,)),)) for phrase in phrases)
    elif isinstance(task, FewshotClassification | FewshotDetection):
        asked = [item for item in sample.objects if not item.ignored and item.category in task.categories]
        if isinstance(task, FewshotClassification):
            yield from (replace(sample, objects=(item,)) for item in asked)
            return
        for category in dict.fromkeys(item.category for item in asked):
            own = tuple(item for item in sample.objects if item.category == category)
            others = (item for item in sample.objects if item.category != category)
            yield replace(sample, objects=own, unlisted=(*sample.unlisted, *others))


def _plan(producer: ConversationProducer, visit: Visit) -> PlannedConversation:
    """`fewshot_detection` sometimes asks for an absent category, which tells nothing of the boxes: it draws again."""
    planned = producer.plan(visit)
    if isinstance(producer.setup.task, FewshotDetection):
        redrawn = (producer.plan(replace(visit, seed=stable_hash(visit.seed, draw))) for draw in range(_MOST_DRAWS))
        if not planned.conversation.objects:
            return next((other for other in redrawn if other.conversation.objects), planned)
    return planned


def _earlier_rounds(producer: ConversationProducer, planned: PlannedConversation) -> Iterator[PlannedConversation]:
    turns, whole = planned.plan.turns, planned.conversation
    if whole.supervise == "last":
        return
    for end, turn in enumerate(islice(turns, len(turns) - 1), 1):
        if turn.role == "assistant" and turn.loss:
            start = Conversation(*turns[:end], tools=whole.tools)
            yield replace(planned, conversation=start, plan=producer.encoder.plan(start, planned.visit.seed))

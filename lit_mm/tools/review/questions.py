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
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.fewshot_detection import FewshotDetection
from lit_mm.tasks.referring import Reg, each_expression
from lit_mm.tasks.traits import traits_of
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
    elif isinstance(task, Reg):
        yield from each_expression(sample)
    elif type(task) is not Chat and (each_question := traits_of(task).each_question):  # A chat's rounds share a row.
        yield from (one for one in each_question(sample) if one.objects or not isinstance(task, FewshotDetection))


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

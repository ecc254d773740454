"""The producer of conversation batches: a task makes turns of a sample, and the encoder tokens and tiles of those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lit_mm.batches.batch import Batch, Collator, Encoded, stand_in
from lit_mm.batches.budget import ImageBudget
from lit_mm.batches.cards import Card
from lit_mm.batches.clips import as_images, check_native, is_native, with_parts_replaced
from lit_mm.batches.encoder import LONGEST_EVALUATED, Encoder, Plan
from lit_mm.batches.isolation import require_isolation
from lit_mm.batches.producer import EntrySetup, Producer, Visit
from lit_mm.batches.readable import conversation_cards, describe_batch
from lit_mm.batches.views import ViewChooser, placed_text
from lit_mm.conversation import Boxes, Conversation, Listing, Part, Picture, Verbatim, assistant
from lit_mm.errors import BadSample, ConfigError, NothingToLearn, warn
from lit_mm.families.chat_format import ChatFormat, without_reasoning
from lit_mm.results import Skipped, Target
from lit_mm.runtime.console import screen_size
from lit_mm.runtime.seeding import generator
from lit_mm.samples import Answer, Sample
from lit_mm.sources.images import check_one_page, place_of
from lit_mm.stream.lanes import Cost
from lit_mm.tasks.chat import Chat
from lit_mm.text.written_boxes import with_tokens_meant

_UNKNOWN_ANSWER = "?"
_LEFT_OUT = "leaves out reasoning or words of some assistant turns, so they are not trained on."


@dataclass(frozen=True, slots=True)
class PlannedConversation:
    visit: Visit
    conversation: Conversation
    plan: Plan
    answered: bool
    """False in prediction, for a sample that comes without an answer."""


class ConversationProducer(Producer[PlannedConversation, Encoded, Batch]):
    has_tokens = True
    resizes_on_device = True

    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        super().__init__(setup, chat_format)
        self.chat_format = chat_format()
        family, self.training = self.chat_format.family, setup.stage == "train"
        if setup.packing:
            require_isolation(self.chat_format, setup.template)
        self.native_video = is_native(family, setup.video)
        if self.native_video and "videos" in setup.provides:
            check_native(self.chat_format, setup.task.fps if isinstance(setup.task, Chat) else None, setup.packing)
        self.budget = ImageBudget.of(family, setup.max_length, setup.image_tokens, setup.max_tiles)
        may_crop = "objects" not in setup.traits.needs
        self.encoder = Encoder(
            self.chat_format,
            ViewChooser(self.budget, setup.augmentation, setup.framing, setup.traits.may_flip, may_crop),
            max_length=setup.max_length if self.training else max(setup.max_length, LONGEST_EVALUATED),
            template=setup.template,
            exact_pixels=setup.exact_pixels,
            truncate=setup.truncate and self.training and not setup.traits.must_fit,
            all_reasoning=self.training,
            resize_on_device=setup.resize_on_device,
        )
        if isinstance(setup.task, Chat):
            self.encoder.text.template.require(setup.provides)
        if isinstance(setup.pad_to, int):
            self.collator = Collator.of(self.chat_format, multiple=setup.pad_to)
        else:
            self.collator = Collator.of(self.chat_format, least=setup.max_length)

    def made_by_task(self, visit: Visit) -> Conversation:
        if "objects" in self.setup.traits.needs:
            check_one_page(visit.sample)
        made = self.setup.task(visit.sample, generator(visit.seed, "task"))
        if not isinstance(made, Conversation):
            raise ConfigError(f"the task {self.setup.task_name} returned {type(made).__name__}, not a Conversation.")
        return made

    def finished(self, made: Conversation, visit: Visit) -> Conversation:
        """What the encoder gets of a task's conversation."""
        return safeguarded(made if self.native_video else as_images(made, self.budget), visit.sample)

    def _conversation(self, visit: Visit) -> Conversation:
        made = self.made_by_task(visit)
        if made.rejected:
            raise ConfigError(
                f'the task {self.setup.task_name} gives `rejected`, so set its batch_kind = "preference".'
            )
        return self.finished(made, visit)

    def plan(self, visit: Visit) -> PlannedConversation:
        visit = self.setup.with_pasted(visit)
        conversation = self._conversation(visit)
        *asked, answer = conversation.turns
        known = any(part.strip() if isinstance(part, str) else conversation.objects for part in answer.parts)
        answered = self.setup.stage != "predict" or known or bool(answer.calls)
        if not answered:
            unknown = assistant(_UNKNOWN_ANSWER)
            conversation = Conversation(*asked, unknown, tools=conversation.tools, categories=conversation.categories)
        plan = self.encoder.plan(conversation, visit.seed)
        if self.training and not plan.tokens.supervised.any():
            raise NothingToLearn("it has no box to list, and is not known to show none, so nothing carries a loss.")
        return PlannedConversation(visit, conversation, plan, answered)

    def cost(self, planned: PlannedConversation) -> Cost:
        return Cost(len(planned.plan.tokens.ids), planned.plan.tiles)

    def pixels(self, planned: PlannedConversation) -> int:
        tilings = (picture.tiling for picture in planned.plan.pictures)
        return sum(tiling.count * tiling.tile[0] * tiling.tile[1] for tiling in tilings)

    def render(self, planned: PlannedConversation) -> Encoded:
        plan = planned.plan
        if plan.tokens.left_out and self.training:
            warn(f"{self.encoder.text.template.name} {_LEFT_OUT} The template chatml keeps them all.")
        return Encoded(
            key=planned.visit.key,
            task=self.setup.task_name,
            tokens=plan.tokens,
            tiles=self.encoder.render(plan),
            tilings=[picture.tiling for picture in plan.pictures],
            truncated=plan.truncated,
            target=None if self.training else self.target(planned),
            video=bool(planned.visit.sample.videos),
        )

    def filler(self) -> Encoded:
        return stand_in(self.chat_format, supervised=True)

    def collate(self, rows: Sequence[Sequence[Encoded]], skipped: Sequence[Skipped], ranks: int) -> Batch:
        return self.collator(rows, skipped, packed=self.setup.packing, stand_in=self.stand_in_for(rows, ranks))

    def stand_in_for(self, rows: Sequence[Sequence[Encoded]], ranks: int) -> Encoded | None:
        """A stand-in image is for gradients. Without one, an evaluation batch is the same on any number of ranks."""
        text_only = not any(sample.tiles for row in rows for sample in row)
        return stand_in(self.chat_format) if text_only and self.training and ranks > 1 else None

    def target(self, planned: PlannedConversation) -> Target:
        plan, conversation, sample = planned.plan, planned.conversation, planned.visit.sample
        answers = conversation.references or (Answer(self.true_answer(planned)),) * planned.answered
        if conversation.references and plan.pictures:
            place = partial(placed_text, seen=plan.pictures[-1], codec=self.chat_format.codec)
            answers = tuple(replace(answer, text=place(answer.text)) for answer in answers)
        known = self.setup.categories
        shapes = plan.turns[-1].parts if planned.answered else self.made_by_task(planned.visit).turns[-1].parts
        target = Target(
            planned.visit.key,
            plan.question,
            tuple(answer for answer in answers if answer.text),
            str(sample.image) if sample.images else None,
            conversation.objects,
            conversation.categories,
            oriented=any(isinstance(part, Boxes | Listing) and part.oriented for part in shapes),
            template=self.encoder.template,
            groups=self._groups(planned),
            options=conversation.options,
            fields=sample.fields,
            images=(*sample.images, *(replace(clip.file, frame=(0, (clip.start or 0.0,))) for clip in sample.videos)),
            checked=tuple(sample.checked_for(known, ignored_too=True)) if known else None,
        )
        return plan.with_frame(target).of_window(sample.window)

    def true_answer(self, planned: PlannedConversation) -> str:
        """Calls are scored as the text that the template makes of them."""
        if not planned.plan.turns[-1].calls:
            return planned.plan.answer
        said = self.chat_format.read(self._answer_ids(planned), Target("", template=self.encoder.template))
        return without_reasoning(said.text)

    def _answer_ids(self, planned: PlannedConversation) -> list[int]:
        """All that the model is to write in the last turn."""
        tokens = planned.plan.tokens
        return list(map(int, tokens.ids[tokens.answer_start :]))

    def _groups(self, planned: PlannedConversation) -> tuple[str, ...]:
        if self.setup.report_by:
            return self.setup.groups_of(planned.visit.sample)
        categories, novel = planned.conversation.categories, self.setup.novel
        if not novel or len(categories) != 1:
            return ()
        return ("novel" if categories[0] in novel else "base",)

    @property
    def _fixed_frames(self) -> int | None:
        """How many frames each clip gets, where the model needs the same number from all in a batch."""
        form, task = self.chat_format.family.video, self.setup.task
        if not self.native_video or "videos" not in self.setup.provides or not form or not form.same_length:
            return None
        return (task.frames if isinstance(task, Chat) else None) or form.default_frames

    def check_mix(self, first: "ConversationProducer") -> None:
        theirs = first._fixed_frames
        if self._fixed_frames and theirs and self._fixed_frames != theirs:
            raise ConfigError(
                f"this model needs the same number of frames from each clip, and the train entries take {theirs} and "
                f"{self._fixed_frames}. Give them the same `frames`."
            )

    def longest_answer(
        self, probes: Iterable[Visit], plan: Callable[[Visit], PlannedConversation] | None = None
    ) -> int:
        lengths = [0]
        for visit in probes:
            with suppress(BadSample):
                planned = (plan or self.plan)(visit)
                texts = [self.encoder.head(answer.text) for answer in self.target(planned).answers]
                lengths += map(self.chat_format.vocabulary.count, texts)
                if planned.plan.turns[-1].reasoning or planned.plan.turns[-1].calls:
                    lengths.append(len(self._answer_ids(planned)))
        return max(lengths)

    def faults(self, planned: PlannedConversation) -> Iterator[tuple[str, str]]:
        if planned.plan.truncated:
            yield "too long", f"it is shortened to fit max_length={self.encoder.max_length}."
        if planned.visit.sample.videos:  # Their frames are known only now, so nothing else has decoded them.
            self.encoder.render(planned.plan)

    def describe(self, batch: Batch) -> str:
        return describe_batch(batch, self.chat_format, screen_size())

    def cards(self, batch: Batch) -> Iterator[Card]:
        return conversation_cards(batch, self.chat_format)


def safeguarded(conversation: Conversation, sample: Sample) -> Conversation:
    """The conversation with what holds for any task, a user's own too, whether or not the task thought of it.

    Its image shows only its window, what it hides is painted over, and boxes written as text keep their tokens.
    """
    parts = (part for turn in conversation.turns for part in turn.parts)
    if not _changes_image(sample) and not any(isinstance(part, str) and "<" in part for part in parts):
        return conversation
    return with_parts_replaced(conversation, partial(_safe_parts, sample=sample))


def _safe_parts(part: Part, sample: Sample) -> Iterator[Part]:
    if isinstance(part, str) and not isinstance(part, Verbatim):
        yield from filter(None, with_tokens_meant(part))
    elif isinstance(part, Picture) and _changes_image(sample) and _is_query(part, sample):
        hidden = tuple(dict.fromkeys((*part.hidden, *sample.hidden)))
        window = sample.window.box if sample.window else part.window
        yield replace(part, hidden=hidden, window=window, pasted=sample.pasted)
    else:
        yield part


def _changes_image(sample: Sample) -> bool:
    return bool(sample.hidden or sample.window or sample.pasted)


def _is_query(picture: Picture, sample: Sample) -> bool:
    """A varied crop of the same image is a reference, which brings its own hidden regions."""
    return place_of(picture.image) == place_of(sample.image) and not picture.vary

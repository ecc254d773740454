"""Conversations as the dataset wrote them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeVar

from numpy.random import Generator

from lit_mm.conversation import Boxes, Clip, Conversation, Part, Picture, Points, Turn, assistant
from lit_mm.errors import BadSample
from lit_mm.runtime.validation import Count, Positive, checked
from lit_mm.samples import Message, Sample
from lit_mm.sources.formats.chats.turns import LITERAL
from lit_mm.tasks.pages import pictures_by_marker

T = TypeVar("T")
_MARKER = re.compile(r"\n?(<image>|<video>)\n?|(<boxes>|<points>)")


@dataclass
@checked
class Chat:
    """Train on the record's own turns, with their tools and reasoning.

    Each `<image>` or `<video>` takes the next one of the record. `<boxes>` and `<points>` take the turn's next index
    list.
    """

    supervise: Literal["all", "last"] = "all"
    """Which answers carry a loss: `all`, or only the `last`."""
    frames: Count | None = None
    """How many frames are taken, evenly, from each video. Default: 8, or under `video="native"` what the model's
    processor takes."""
    stage: str = "train"
    fps: Positive | None = None
    """Take this many frames a second instead, and at most `frames`."""

    needs: ClassVar[tuple[str, ...]] = ("turns",)
    takes_prompt: ClassVar = False

    def each_question(self, sample: Sample) -> list[Sample]:
        """For each answer that carries a loss, the chat in which no other does. Outside training it ends there."""
        silent = [replace(turn, loss=False) if turn.role == "assistant" else turn for turn in sample.turns]
        return [
            replace(sample, turns=(*silent[:at], turn, *silent[at + 1 :]))
            for at, turn in enumerate(sample.turns)
            if turn.role == "assistant" and turn.loss and self.supervise == "all" and self.stage != "predict"
        ]

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        stills = pictures_by_marker(sample, sum(message.text.count("<image>") for message in sample.turns))
        clips = [[Picture(video.file, clip=Clip(video, self.frames, self.fps))] for video in sample.videos]
        # LLaVA-Video writes <image> for its videos.
        media = {"<image>": stills, "<video>": clips}
        if not stills and not any("<video>" in message.text for message in sample.turns):
            media = {"<image>": clips}
        for marker, given in media.items():
            count = sum(message.text.count(marker) for message in sample.turns)
            if count and count != len(given) and (given or marker == "<image>"):
                raise BadSample(
                    f"the text has {count} {marker} markers, and the record has {len(given)} {marker[1:-1]}s."
                )
        pictures = {marker: iter(given) for marker, given in media.items() if given}
        turns = [_turn(message, _parts(message, sample, pictures)) for message in sample.turns]
        first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise BadSample("the conversation has no user turn.")
        opening = [turn for turn in turns[:first] if turn.role == "system" and turn.parts]
        unplaced = [picture for rest in pictures.values() for group in rest for picture in group]
        turns = [*opening, replace(turns[first], parts=(*unplaced, *turns[first].parts)), *turns[first + 1 :]]
        return Conversation(*self._ending_in_an_answer(turns), supervise=self.supervise, tools=sample.tools)

    def _ending_in_an_answer(self, turns: list[Turn]) -> list[Turn]:
        """Outside training the last turn is the truth to score against, which one without loss is not."""
        if self.stage == "predict":
            if turns[-1].role != "assistant":
                return [*turns, assistant()]
            return turns if turns[-1].loss else [*turns[:-1], assistant()]
        answers = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
        if self.stage != "train" and self.supervise == "all":
            answers = [number for number in answers if turns[number].loss] or answers
        end = answers[-1] + 1 if answers else 0
        if [turn.role for turn in turns[-2:]] == ["user", "user"]:
            raise BadSample("two user turns in a row.")
        return turns[:end]


def _turn(message: Message, parts: tuple[Part, ...]) -> Turn:
    return Turn(message.role, parts, message.loss, message.reasoning, message.calls, message.call_id, message.tool_name)


def _parts(message: Message, sample: Sample, pictures: Mapping[str, Iterator[list[Picture]]]) -> tuple[Part, ...]:
    if "<" in message.text or message.boxes or message.points:
        return tuple(_marked_parts(message, sample, pictures))
    return (message.text,) if message.text else ()


def _marked_parts(message: Message, sample: Sample, pictures: Mapping[str, Iterator[list[Picture]]]) -> Iterator[Part]:
    located = bool(sample.objects or sample.points)
    lists = {"<boxes>": message.boxes, "<points>": message.points}
    for marker, given in lists.items():
        if located and message.text.count(marker) != len(given):
            raise BadSample(f"a turn has {message.text.count(marker)} {marker} markers and {len(given)} index lists.")
    boxes, points = iter(message.boxes), iter(message.points)
    for piece in filter(None, _MARKER.split(message.text)):
        if piece in pictures:
            yield from next(pictures[piece])
        elif piece == "<boxes>" and located:
            yield Boxes(_taken(sample.objects, next(boxes), "box"))
        elif piece == "<points>" and located:
            yield Points(_taken(sample.points, next(points), "point"))
        else:
            yield piece.replace(LITERAL, "<")


def _taken(items: Sequence[T], indexes: Sequence[int], what: str) -> tuple[T, ...]:
    if not indexes or max(indexes) >= len(items):
        raise BadSample(f"a turn asks for the {what} indexes {list(indexes)}, and the record has {len(items)}.")
    return tuple(items[index] for index in indexes)

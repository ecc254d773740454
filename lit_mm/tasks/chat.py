"""Conversations as the dataset wrote them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from numpy.random import Generator

from lit_mm.conversation import Boxes, Conversation, Part, Picture, Points, Turn, assistant
from lit_mm.errors import BadSample, check_choice
from lit_mm.samples import Message, Sample
from lit_mm.sources.formats.llava import LITERAL_MARKER

T = TypeVar("T")
_MARKER = re.compile(r"\n?(<image>)\n?|(<boxes>|<points>)")


@dataclass
class Chat:
    """Each `<image>` takes the next image; `<boxes>` and `<points>` take the turn's next list of indexes."""

    supervise: str = "all"
    """`all` answers, or only the `last`."""
    stage: str = "train"

    needs: ClassVar = ("turns",)

    def __post_init__(self) -> None:
        check_choice("supervise", self.supervise, ("all", "last"))

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        markers = sum(message.text.count("<image>") for message in sample.turns)
        if markers and markers != len(sample.images):
            raise BadSample(f"the text has {markers} <image> markers, and the record has {len(sample.images)} images.")
        pictures = iter([Picture(image, () if number else sample.hidden) for number, image in enumerate(sample.images)])
        turns = [Turn(message.role, tuple(_parts(message, sample, pictures))) for message in sample.turns]
        first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise BadSample("the conversation has no user turn.")
        opening = [turn for turn in turns[:first] if turn.role == "system" and turn.parts]
        turns = [*opening, Turn("user", (*pictures, *turns[first].parts)), *turns[first + 1 :]]
        if turns[-1].role == "user":
            turns = [*turns, assistant()] if self.stage == "predict" else turns[:-1]
        return Conversation(*turns, supervise=self.supervise)


def _parts(message: Message, sample: Sample, pictures: Iterator[Picture]) -> Iterator[Part]:
    located = bool(sample.objects or sample.points)
    lists = {"<boxes>": message.boxes, "<points>": message.points}
    for marker, given in lists.items():
        if located and message.text.count(marker) != len(given):
            raise BadSample(f"a turn has {message.text.count(marker)} {marker} markers and {len(given)} index lists.")
    boxes, points = iter(message.boxes), iter(message.points)
    for piece in filter(None, _MARKER.split(message.text)):
        if piece == "<image>":
            yield next(pictures)
        elif piece == "<boxes>" and located:
            yield Boxes(_taken(sample.objects, next(boxes), "box"))
        elif piece == "<points>" and located:
            yield Points(_taken(sample.points, next(points), "point"))
        else:
            yield piece.replace(LITERAL_MARKER, "<image>")


def _taken(items: Sequence[T], indexes: Sequence[int], what: str) -> tuple[T, ...]:
    if not indexes or max(indexes) >= len(items):
        raise BadSample(f"a turn asks for the {what} indexes {list(indexes)}, and the record has {len(items)}.")
    return tuple(items[index] for index in indexes)

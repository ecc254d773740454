"""What a task makes of a sample. Parts stay structured until they are encoded, so text is never a control token."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lit_mm.errors import BadSample, SameAnswers
from lit_mm.samples import Answer, Box, ImageRef, Object, Patch, Sample, ToolCall, Video, after_last_question

THINK_TAG = re.compile("(</?think>)")
"""What encloses reasoning that is written inside an answer."""


@dataclass(frozen=True, slots=True)
class Clip:
    """A video, and which of its frames to take. With neither `frames` nor `fps`, the default holds."""

    video: Video
    """The video."""
    frames: int | None = None
    """How many; with `fps`, how many at most."""
    fps: float | None = None
    """Take this many frames a second."""


@dataclass(frozen=True, slots=True)
class Picture:
    """An image in a turn. A bare `ImageRef` stands for a picture with the defaults."""

    image: ImageRef
    """The image."""
    hidden: tuple[Box, ...] = ()
    """Regions painted black before any geometry."""
    keep: tuple[Box, ...] = ()
    """Regions that must stay wholly in view."""
    crop: Object | None = None
    """Show only this object, upright and with a little context, in one tile."""
    vary: bool = False
    """Jitter the crop, so that it is no pixel copy of a part of the query image."""
    in_video: bool = False
    """A frame, which gets one tile."""
    clip: Clip | None = None
    """Set when the picture stands for a whole clip, whose file `image` then is."""
    window: Box | None = None
    """Show only this part of the image."""
    pasted: tuple[Patch, ...] = ()
    """Parts of other images, painted onto it before any geometry."""


class Verbatim(str):
    """Text that the model itself wrote, so that control tokens in it, such as those of boxes, are meant."""


@dataclass(frozen=True, slots=True)
class Boxes:
    """Boxes in the latest picture that the text depends on: a view that loses one is drawn again."""

    objects: tuple[Object, ...]
    """The objects whose boxes are written."""
    oriented: bool = False
    """Write four corners for each."""


@dataclass(frozen=True, slots=True)
class Points:
    """Points in the latest picture. As with `Boxes`, all must stay in view."""

    points: tuple[tuple[float, float], ...]
    """Each as (x, y), in pixels of the original image."""


@dataclass(frozen=True, slots=True)
class Listing:
    """Those of `objects` that are in view in the latest picture, by category and in reading order."""

    objects: tuple[Object, ...]
    """The objects that may be listed."""
    oriented: bool = False
    """Write four corners for each."""
    labelled: bool = True
    """Write each category's name with its boxes."""
    incomplete: frozenset[str] = frozenset()
    """Categories of which the picture may hold more than is listed. The end of their list carries no loss."""


Part = str | Picture | Boxes | Points | Listing


@dataclass(frozen=True, slots=True)
class Turn:
    """One message of a conversation. `user` and `assistant` make the usual ones."""

    role: str
    """`system`, `user`, `assistant`, or `tool` for a tool's reply."""
    parts: tuple[Part, ...]
    """Its content, in order: text, and any of `Picture`, `Boxes`, `Points` and `Listing`."""
    loss: bool = True
    """False for an assistant turn that is shown but not trained on."""
    reasoning: str = ""
    """What the assistant thought before it answered."""
    calls: tuple[ToolCall, ...] = ()
    """The tools that the assistant calls, after its parts."""
    call_id: str = ""
    """Of a tool's reply: the call that it answers."""
    tool_name: str = ""
    """Of a tool's reply: the tool that gave it."""


def picture_of(sample: Sample) -> Picture:
    """The sample's image, with what a few-shot phase hides in it painted black."""
    return Picture(sample.image, sample.hidden)


def user(*parts: Part | ImageRef) -> Turn:
    """A user's turn of text, images and boxes, as in `user(sample.image, "What is this?")`."""
    return _turn("user", parts)


def assistant(*parts: Part) -> Turn:
    """The model's turn, which carries the loss."""
    return _turn("assistant", parts)


def system(text: str) -> Turn:
    """The turn that may open a conversation, with instructions for the model."""
    return _turn("system", [text])


def _turn(role: str, parts: Sequence[Part | ImageRef]) -> Turn:
    return Turn(role, tuple(Picture(part) if isinstance(part, ImageRef) else part for part in parts if part != ""))


@dataclass(frozen=True, init=False)
class Conversation:
    """An optional system turn, then user and assistant turns in alternation, and the truth to score against.

    Tools' replies may follow an assistant turn, in place of the user's turn or before it.
    """

    turns: tuple[Turn, ...]
    """The turns, in order."""
    references: tuple[Answer, ...]
    """Every right answer to the last question. Default: the last turn's text."""
    objects: tuple[Object, ...]
    """The true objects, ignored ones too, for tasks that are scored by their boxes."""
    categories: tuple[str, ...]
    """The categories that the last question is about."""
    supervise: str
    """`all` answers, or only the `last`."""
    options: tuple[str, ...]
    """Of a last question that is multiple choice, in the order of their letters."""
    tools: tuple[str, ...]
    """The JSON text of each tool that the assistant may call."""
    rejected: tuple[Turn, ...] = ()
    """Of a preference pair: the worse answer, in place of all that follows the last user turn."""

    def __init__(
        self,
        *turns: Turn,
        references: Sequence[str | Answer] = (),
        objects: Sequence[Object] = (),
        categories: Sequence[str] = (),
        supervise: str = "all",
        options: Sequence[str] = (),
        tools: Sequence[str] = (),
        rejected: Turn | Sequence[Turn] = (),
    ) -> None:
        _check_order(turns)
        answers = tuple(Answer(item) if isinstance(item, str) else item for item in references)
        vars(self).update(turns=turns, references=answers, objects=tuple(objects), categories=tuple(categories))
        vars(self).update(supervise=supervise, options=tuple(options), tools=tuple(tools))
        vars(self).update(rejected=(rejected,) if isinstance(rejected, Turn) else tuple(rejected))

    def sides(self) -> tuple["Conversation", "Conversation"]:
        """Of a pair: a conversation for the chosen answer and one for the rejected, each with the other as `rejected`.

        Turns with which both answers begin belong to the prompt, and no turn of the prompt carries a loss.
        """
        place = after_last_question(self.turns)
        prompt, ours, theirs = self.turns[:place], self.turns[place:], self.rejected
        if list(map(_trimmed, ours)) == list(map(_trimmed, theirs)):
            raise SameAnswers("the chosen and the rejected answer are the same.")
        while len(ours) > 1 and len(theirs) > 1 and ours[0] == theirs[0]:
            prompt, ours, theirs = (*prompt, ours[0]), ours[1:], theirs[1:]
        if any(turn.role == "user" for turn in theirs) or ours[0].role == "tool" or theirs[0].role == "tool":
            raise BadSample("the two answers first differ in a turn that is not the assistant's.")
        if any(isinstance(part, Picture) for turn in (*ours, *theirs) for part in turn.parts):
            raise BadSample("an answer brings an image that the other one lacks.")
        shown = tuple(replace(turn, loss=False) if turn.role == "assistant" else turn for turn in prompt)
        return self._with((*shown, *ours), theirs), self._with((*shown, *theirs), ours)

    def _with(self, turns: tuple[Turn, ...], rejected: tuple[Turn, ...]) -> "Conversation":
        _check_order(turns)
        changed = copy.copy(self)
        vars(changed).update(turns=turns, rejected=rejected, supervise="all")
        return changed


def answer_place(turns: Sequence[Turn]) -> int:
    """Where the prompt of a pair's side ends: at the first assistant turn that carries a loss."""
    return next((place for place, turn in enumerate(turns) if turn.role == "assistant" and turn.loss), len(turns))


def _trimmed(turn: Turn) -> Turn:
    parts = (part.strip() if isinstance(part, str) else part for part in turn.parts)
    return replace(turn, parts=tuple(filter(None, parts)), reasoning=turn.reasoning.strip())


def _check_order(turns: Sequence[Turn]) -> None:
    start = 1 if turns and turns[0].role == "system" else 0
    for number, turn in enumerate(turns[start:], start):
        if turn.role == "system":
            raise BadSample("a system turn stands after the first turn.")
        if turn.role not in ("user", "assistant", "tool"):
            raise BadSample(f"a turn has the unknown role {turn.role!r}.")
        if number == start and turn.role != "user":
            raise BadSample("the first turn is not the user's.")
        if number > start and turn.role == turns[number - 1].role != "tool":
            raise BadSample(f"two {turn.role} turns in a row.")
        if turn.role == "tool" and turns[number - 1].role == "user":
            raise BadSample("a tool's reply follows a user turn.")
        if turn.role != "assistant" and (turn.calls or turn.reasoning):
            raise BadSample(f"a {turn.role} turn holds calls or reasoning.")
        if turn.role == "assistant" and any(isinstance(part, Picture) for part in turn.parts):
            raise BadSample("an assistant turn holds an image.")
    if len(turns) == start or turns[-1].role != "assistant":
        raise BadSample("the conversation has no answer.")

"""The records that sources yield. Coordinates are pixels of the upright image, from its top left corner."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from lit_mm.errors import BadSample

Box = tuple[float, float, float, float]
"""x0, y0, x1, y1."""
Polygon = tuple[float, ...]
"""x, y, x, y, ..."""
Size = tuple[int, int]
"""Width, height."""


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Where an image is. A reader gets one from `Source.image`."""

    path: str
    """A local path or an fsspec URL."""
    name: str = ""
    """The name that the annotations use, which stays the same when the dataset moves."""
    width: int | None = None
    """In pixels, where it is known."""
    height: int | None = None
    """In pixels, where it is known."""
    span: tuple[int, int] | None = None
    """Offset and length of the image's bytes, when `path` holds many images."""
    frame: tuple[int, tuple[float, ...]] | None = None
    """When `path` is a video: this frame's number among those taken, and their times in seconds."""
    jpeg_orientation: int = 0
    """Set with the true size for an RGB or grey JPEG, so that decoding need not parse its header again."""
    page: int | None = None
    """When `path` is a document: the page's number, from 1."""
    levels: tuple[float, float] | None = None
    """In an image of more than 8 bits: the values that become black and white."""

    @property
    def size(self) -> Size:
        if self.width is None or self.height is None:
            raise BadSample(f"the size of {self} is not known.")
        return self.width, self.height

    def __str__(self) -> str:
        return f"{self.path}/{self.name}" if self.span else self.path


@dataclass(frozen=True, slots=True)
class Video:
    """A video, or a part of one."""

    file: ImageRef
    """A video file, or a folder of frames."""
    start: float | None = None
    """Where the part starts, in seconds."""
    end: float | None = None
    """Where it ends, in seconds."""
    fps: float | None = None
    """The frames per second of a folder of frames."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The assistant's call of a tool."""

    name: str
    """The tool's name."""
    arguments: str = "{}"
    """A JSON object, as text."""
    id: str = ""
    """What the tool's reply names as its `call_id`."""


@dataclass(frozen=True, slots=True)
class Message:
    """A turn as the dataset wrote it, markers such as `<image>` included."""

    role: str
    """`system`, `user`, `assistant`, or `tool` for a tool's reply."""
    text: str
    """The turn's words."""
    boxes: tuple[tuple[int, ...], ...] = ()
    """For each `<boxes>` marker, indexes into the sample's objects."""
    points: tuple[tuple[int, ...], ...] = ()
    """For each `<points>` marker, indexes into the sample's points."""
    loss: bool = True
    """False for an assistant turn that the dataset marks as not to be trained on."""
    reasoning: str = ""
    """What the assistant thought before it answered."""
    calls: tuple[ToolCall, ...] = ()
    """The tools that the assistant calls, after its text."""
    call_id: str = ""
    """Of a tool's reply: the call that it answers."""
    tool_name: str = ""
    """Of a tool's reply: the tool that gave it."""


@dataclass(frozen=True, slots=True)
class Answer:
    """One right answer to a question."""

    text: str
    """The answer's words."""
    weight: float = 1.0
    """Training draws an answer in proportion to this."""
    votes: int = 0
    """How many people gave this answer, where the dataset lists each person's."""


@dataclass(frozen=True, slots=True)
class Object:
    """A thing in an image."""

    category: str
    """The name of its class."""
    box: Box | None = None
    """None stands for the whole image until its size has been read."""
    quad: Polygon | None = None
    """The four corners of an oriented box, in the dataset's order."""
    polygons: tuple[Polygon, ...] = ()
    """The outlines of its mask."""
    rle: Mapping[str, Any] | None = None
    """A mask in COCO's run-length form."""
    crowd: bool = False
    """True for a box around many instances. It is left out of answers, and ignored in scores."""
    difficult: bool = False
    """True where the dataset marks it so. It too is left out of answers, and ignored in scores."""
    phrases: tuple[str, ...] = ()
    """Expressions that refer to this object alone."""

    @property
    def ignored(self) -> bool:
        """Left out of answers, and neither rewarded nor punished in scores."""
        return self.crowd or self.difficult

    @property
    def shape(self) -> Polygon:
        """The corners of its oriented box, or else of its upright one."""
        return self.quad or corners(self.box or (0, 0, 0, 0))

    @property
    def is_blind_spot(self) -> bool:
        """A region that nobody annotated, such as KITTI's `DontCare`: a crowd of no category."""
        return self.crowd and not self.category


@dataclass(frozen=True, slots=True)
class Word:
    """A word or a line of text in an image."""

    text: str
    """What is written."""
    box: Box | None = None
    """Where it is."""
    confidence: float | None = None
    """How sure the transcription is, from 0 to 1."""
    line: int = 0
    """The number of its line."""


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a large image that one visit shows, in an entry with `slices`."""

    box: Box
    """Where it lies in the image."""
    inner: Box
    """A box that reaches beyond this counts as cut."""
    least: float
    """Objects whose longer side is no more than this are left to smaller windows."""
    truth: tuple[tuple[Object, ...], tuple[str, ...]] | None = None
    """In an image's first window: all the image's objects, and the categories that it was checked for."""

    def answers_for(self, box: Box) -> bool:
        """Whether the box is whole here, and large enough. A predicted one may fall a little short."""
        (x0, y0, x1, y1), (left, top, right, bottom) = box, self.inner
        return left < x0 and top < y0 and x1 < right and y1 < bottom and max(x1 - x0, y1 - y0) >= 0.9 * self.least


@dataclass(frozen=True, slots=True)
class Patch:
    """A part of another image, which the augmentation `paste` has put onto a sample's."""

    image: ImageRef
    """Where the part comes from."""
    source: Box
    """The part, in that image."""
    place: Box
    """Where it lies in the sample's."""
    hidden: tuple[Box, ...] = ()
    """Regions of its own image to paint black."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One record of a dataset, whatever its format. A reader fills the fields that it has, and a task reads them.

    `sample.image` is the first of `images`.
    """

    key: str = ""
    """The dataset's own id. Left empty, the index makes one from the image's name and the content."""
    images: tuple[ImageRef, ...] = ()
    """Its images, in the order in which its text refers to them."""
    videos: tuple[Video, ...] = ()
    """Its videos, likewise."""
    captions: tuple[str, ...] = ()
    """Descriptions of the image."""
    turns: tuple[Message, ...] = ()
    """The turns of a chat."""
    question: str | None = None
    """A question about the image."""
    answers: tuple[Answer, ...] = ()
    """The right answers to `question`."""
    objects: tuple[Object, ...] = ()
    """The things in the first image."""
    points: tuple[tuple[float, float], ...] = ()
    """Places in the first image, as (x, y)."""
    words: tuple[Word, ...] = ()
    """The text in the image."""
    document: str | None = None
    """The JSON text of the fields to extract from the image."""
    parallels: tuple[ImageRef, ...] = ()
    """Further images aligned with the first: depth, edges, another band."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The record's other plain values, for `group_by` and `report_by`."""
    unlisted: tuple[Object, ...] = ()
    """Objects that are in the image but must stay out of every answer, such as those that are not shots."""
    hidden: tuple[Box, ...] = ()
    """Regions to paint black."""
    tools: tuple[str, ...] = ()
    """The JSON text of each tool that the assistant may call, as `{"type": "function", "function": {...}}`."""
    options: tuple[str, ...] = ()
    """The choices of a multiple-choice question, without their letters."""
    correct: tuple[int, ...] = ()
    """The right ones of `options`, by index."""
    hint: str = ""
    """Text that comes with the question."""
    rejected: tuple[Message, ...] = ()
    """A worse answer than the sample's own, which is all after its last user turn, or its caption."""
    episode: tuple[str, str] | None = None
    """In a list of fixed episodes: the name of the sample's episode, and `support` or `query`."""
    incomplete: tuple[str, ...] = ()
    """Categories of which the image holds more than `objects` has, as when a shape has no box. `""` stands for any."""
    withheld: tuple[Box, ...] = ()
    """Regions that are no background: objects that a few-shot phase does not know, and slivers in a pasted patch."""
    absent: tuple[str, ...] | None = None
    """Where only some categories were looked for: those that were not found. None means that all were looked for."""
    window: Window | None = None
    """Set by `slices`: the part of the image to show. Coordinates stay those of the whole image."""
    pasted: tuple[Patch, ...] = ()
    """Set by the augmentation `paste`: what lies on the first image, from the lowest up."""

    @property
    def image(self) -> ImageRef:
        if not self.images:
            raise BadSample("the sample has no image.")
        return self.images[0]

    @property
    def present(self) -> set[str]:
        """The categories that the image is known to show, with or without a box."""
        return {item.category for item in (*self.objects, *self.unlisted)}.union(self.incomplete)

    def checked_for(self, categories: Iterable[str], *, ignored_too: bool = False) -> list[str]:
        """Those of the categories of which the image holds just the `objects` that are not ignored, which may be none.

        Only for these may an answer say that there is none, end a list or give a count. `ignored_too` is for scores
        and losses that pass over the regions of ignored objects: those objects then leave their category checked.
        """
        lacking = {item.category for item in self.unlisted}.union(self.incomplete)
        if not ignored_too:
            lacking.update(item.category for item in self.objects if item.ignored)
        if "" in lacking:
            return []
        if self.absent is not None:
            looked_for = self.present.union(self.absent)
            categories = (name for name in categories if name in looked_for)
        return [name for name in categories if name not in lacking]


class _HasRole(Protocol):
    @property
    def role(self) -> str: ...


def after_last_question(turns: Sequence[_HasRole]) -> int:
    """The place after the last user turn, or 0."""
    return max((place + 1 for place, turn in enumerate(turns) if turn.role == "user"), default=0)


def chat_features(turns: Sequence[Message]) -> Iterator[str]:
    """What the turns hold that not every chat template can show."""
    for turn in turns:
        if turn.role == "tool":
            yield "replies"
        if turn.calls:
            yield "calls"
        if len(turn.calls) > 1:
            yield "parallel_calls"
        if turn.calls and turn.text.rpartition("</think>")[2].strip():
            yield "words_with_calls"
        if turn.reasoning:
            yield "reasoning"


def corners(box: Box) -> Polygon:
    x0, y0, x1, y1 = box
    return x0, y0, x1, y0, x1, y1, x0, y1


def hull(polygon: Polygon) -> Box:
    xs, ys = polygon[0::2], polygon[1::2]
    return min(xs), min(ys), max(xs), max(ys)

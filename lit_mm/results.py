"""What metrics compare: a model's prediction and the truth that travelled beside the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lit_mm.samples import Answer, ImageRef, Object, Size, Window

Matrix = tuple[tuple[float, ...], ...]
"""3×3, as Python floats so that no precision plugin can cast it."""
TROUBLES = ("bad_samples", "truncated", "reached_max_new_tokens", "unparsed", "looped")
"""What an entry reports beside its samples, its loss and its metrics."""


@dataclass(frozen=True, slots=True)
class Target:
    """The truth for one evaluated sample, which a metric compares with a `Prediction`."""

    key: str
    """`entry/sample key`."""
    prompt: str = ""
    """The last question, without template or image tokens."""
    answers: tuple[Answer, ...] = ()
    """Every right answer."""
    image: str | None = None
    """Where the image is."""
    objects: tuple[Object, ...] = ()
    """The true objects, in pixels of the original image."""
    categories: tuple[str, ...] = ()
    """The categories that the question is about."""
    to_original: Matrix | None = None
    """From pixels of the model's input to pixels of the original image."""
    input_size: Size | None = None
    """The size of the model's input, in pixels."""
    oriented: bool = False
    """Whether the answer gives oriented boxes."""
    template: str | None = None
    """The entry's own template, which says how an answer ends."""
    groups: tuple[str, ...] = ()
    """The value of the entry's `report_by` field, or `FIELD=VALUE` for each of several."""
    options: tuple[str, ...] = ()
    """Of a multiple-choice question, in the order of their letters. `answers` then holds the right letters."""
    rejected: str | None = None
    """Of a preference pair, whose chosen answer is in `answers`."""
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The plain values of the sample's record."""
    original_size: Size | None = None
    """Of the upright image, in a batch of boxes."""
    checked: tuple[str, ...] | None = None
    """The categories in which a box that matches none of `objects` is known to be wrong. None stands for all."""
    window: Window | None = None
    """With `slices`: the part of the image that was shown."""
    images: tuple[ImageRef, ...] = ()
    """All of the sample's images, and then the first frame of each of its videos."""

    def of_window(self, window: Window | None) -> "Target":
        """The target of that part alone, in which the objects that it cuts count as crowds."""
        if window is None:
            return self
        judged = (o if o.box and window.answers_for(o.box) else replace(o, crowd=True) for o in self.objects)
        return replace(self, objects=tuple(judged), window=window)

    @property
    def group(self) -> str | None:
        """The `groups` as one text."""
        return ", ".join(self.groups) if self.groups else None


@dataclass(frozen=True, slots=True)
class Prediction:
    """What the model answered, with the boxes and points that were read from it."""

    text: str
    """The generated answer."""
    objects: tuple[Object, ...] = ()
    """The boxes in the text, in its order, in pixels of the original image."""
    points: tuple[tuple[float, float], ...] = ()
    """The points in the text, likewise."""
    finished: bool = True
    """False when generation stopped at `max_new_tokens` before the model ended its turn."""
    parsed: bool = True
    """False when some of the text looks like coordinates and could not be read."""
    confidences: tuple[float, ...] = ()
    """From 0 to 1, for each of `objects`. Empty where the probabilities of the tokens are not known."""
    looped: bool = False
    """True when the answer ends in boxes that it gives over and over. Each is in `objects` once."""
    confidence: float | None = None
    """For a predict entry of a run: from 0 to 1, how sure the model is of the whole answer."""
    extracted: tuple[tuple[str, str, float], ...] = ()
    """Likewise, for `extract`: each field's name, such as `items.1.price`, its value as text, and its confidence."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Skipped:
    """A bad sample that was left out."""

    key: str
    """`entry/sample key`."""
    cause: str
    """What is wrong with it."""

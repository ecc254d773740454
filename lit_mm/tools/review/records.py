"""All that the review of a run shows. Coordinates are pixels of a sample's first image, upright."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from lit_mm.batches.cards import Card
from lit_mm.results import Skipped
from lit_mm.samples import Box, ImageRef, Polygon


def worst_if_nan(value: float) -> float:
    """A loss or a suspicion as a key to sort by. NaN cannot be ordered, so it counts as infinity."""
    return math.inf if math.isnan(value) else value


@dataclass(frozen=True, slots=True)
class Curve:
    name: str
    """As it was logged, such as `train/loss` or `val/vqa/accuracy`."""
    steps: tuple[int, ...]
    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    """An answer's tokens, joined, give its text. The end token has its own name, such as `</s>`."""
    loss: float


@dataclass(frozen=True, slots=True)
class ScoredAnswer:
    """One of the answers that a sample teaches: a caption, a round of a chat, a box, or one side of a pair."""

    prompt: str
    tokens: tuple[Token, ...]
    role: str = ""
    """`chosen` or `rejected` in a preference pair."""


@dataclass(frozen=True, slots=True)
class ShownBox:
    category: str
    box: Box
    quad: Polygon | None = None
    """The corners of an oriented box."""
    ignored: bool = False
    """A true box that is a crowd or difficult."""
    confidence: float | None = None
    """Of a predicted box."""
    suspicion: float | None = None
    """Of a true box of a train entry: the higher, the more likely it is wrong. Comparable within the entry."""
    number: int | None = None
    """Of a true box: its place among the sample's objects, from 0."""


@dataclass(frozen=True, slots=True)
class ReviewedSample:
    key: str
    """`entry/sample key`."""
    badness: float
    """What the entry is ranked by. The higher, the worse."""
    prompt: str = ""
    truths: tuple[str, ...] = ()
    """Every right answer to `prompt`. Of a preference pair, the chosen one."""
    rejected: str | None = None
    """Of a preference pair."""
    prediction: str | None = None
    """None where no answer was generated: in a large entry only the worst samples get one."""
    loss: float | None = None
    """The mean over its answer tokens."""
    scores: Mapping[str, float] = field(default_factory=dict)
    categories: tuple[str, ...] = ()
    group: str | None = None
    """The value of the entry's `report_by` field."""
    images: tuple[ImageRef, ...] = ()
    true_boxes: tuple[ShownBox, ...] = ()
    predicted_boxes: tuple[ShownBox, ...] = ()
    predicted_points: tuple[tuple[float, float], ...] = ()
    answers: tuple[ScoredAnswer, ...] = ()
    """In the sample's own order. `prompt` belongs to the worst."""


@dataclass(frozen=True, slots=True)
class ReviewedEntry:
    stage: str
    name: str
    task: str
    samples: tuple[ReviewedSample, ...]
    """Worst first."""
    ranked_by: str
    """What a sample's `badness` is, in a few words: `suspicion`, `loss`."""
    compares_characters: bool = False
    """Whether the answers are text that was read from the image, so that a character diff helps."""
    excluded: tuple[str, ...] = ()
    """The keys that its `exclude` already holds, without `entry/`."""
    exclude_setting: str = ""
    """Such as `data.train.cells.exclude`. A val entry that `holdout` made has that of its train entry."""
    skipped: tuple[Skipped, ...] = ()
    """The samples that could not be used."""

    @property
    def label(self) -> str:
        return f"{self.stage}.{self.name}"


@dataclass(frozen=True, slots=True)
class SpikeSample:
    key: str
    loss: float
    """The mean over its answer tokens, at that step."""
    tokens: int
    """How many of its tokens carried a loss."""
    card: Card | None = None
    """The sample as that step saw it, replayed from the stream. None where it was not replayed."""


@dataclass(frozen=True, slots=True)
class Spike:
    step: int
    """On the axis of the curves."""
    loss: float
    usual: float
    """The loss of the steps around it."""
    samples: tuple[SpikeSample, ...]
    """Worst first."""


@dataclass(frozen=True, slots=True)
class Review:
    run: str
    """The name of the run's folder."""
    checkpoint: str
    """The file whose weights gave the losses, from the run's folder."""
    step: int
    """Of that checkpoint."""
    entries: tuple[ReviewedEntry, ...]
    curves: tuple[Curve, ...] = ()
    spikes: tuple[Spike, ...] = ()
    notes: tuple[str, ...] = ()
    """What the reader should know, a sentence each, such as that the run is still under way."""
    exclusions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each train entry, reviewed or not, by its `exclude_setting`: the keys that it excludes already."""

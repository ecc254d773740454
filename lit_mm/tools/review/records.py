"""All that a review or a comparison shows. Coordinates are pixels of a sample's first image, upright."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lit_mm.batches.boxes import SURE
from lit_mm.batches.cards import Card
from lit_mm.results import Prediction, Skipped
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
    verdict: str = ""
    """`right` or `wrong` where its scores tell, and in a comparison `better` or `worse`."""
    earlier: "ReviewedSample | None" = None
    """In a comparison, the sample in the first run."""

    def answered(self, said: Prediction, only_sure: bool) -> "ReviewedSample":
        """With this prediction. `only_sure` is for a detector, most of whose boxes are faint guesses."""
        if len(self.images) != 1:  # The coordinates are those of the last image, and the page draws on the first.
            return replace(self, prediction=said.text)
        confidences = said.confidences or [None] * len(said.objects)
        boxes = (
            ShownBox(item.category, item.box, item.quad, confidence=confidence)
            for item, confidence in zip(said.objects, confidences, strict=True)
            if item.box and not (only_sure and (confidence or 0) < SURE)
        )
        return replace(self, prediction=said.text, predicted_boxes=tuple(boxes), predicted_points=said.points)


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
    scores: Mapping[str, float] = field(default_factory=dict)
    """Of the whole entry, where they are known."""
    can_judge: bool = True
    """False for a train entry whose boxes the model has not learnt, so that their suspicions mean nothing."""
    key_prefix: str = ""
    """What its keys have in front in a list to exclude."""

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
    """A training step and its samples."""

    step: int
    """On the axis of the curves."""
    loss: float
    usual: float | None
    """The loss of the steps before it. None for a step that is no spike."""
    samples: tuple[SpikeSample, ...]
    """Worst first."""
    more: int = 0
    """How many other samples the step had."""


@dataclass(frozen=True, slots=True)
class Exclusions:
    """What a list of samples to exclude starts from."""

    dataset: str = ""
    """The end of its dataset's path."""
    already: tuple[str, ...] = ()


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
    exclusions: Mapping[str, Exclusions] = field(default_factory=dict)
    """For each entry, reviewed or not, by its `exclude_setting`."""
    steps: tuple[Spike, ...] = ()
    """Every logged step with its worst samples, so that any can be opened. Those of a long run have few."""


@dataclass(frozen=True, slots=True)
class Difference:
    """One score of two runs, on the samples that they share."""

    entry: str
    score: str
    first: float
    second: float
    interval: tuple[float, float] | None
    """The 95% interval of `second - first`."""
    verdict: str
    """Of the second run, such as `better`. Empty where the interval holds 0."""

    @property
    def is_main(self) -> bool:
        """Whether it is of more than one category, field or group."""
        return self.score.partition("/")[2] in ("", "base", "novel")

    def cells(self) -> list[str]:
        ends = "{:+.3f} to {:+.3f}".format(*self.interval) if self.interval else "none"
        numbers = f"{self.first:.3f}", f"{self.second:.3f}", f"{self.second - self.first:+.3f}"
        return [self.entry, self.score, *numbers, ends, self.verdict or "unclear"]


@dataclass(frozen=True, slots=True)
class Comparison:
    runs: tuple[str, str]
    entries: tuple[ReviewedEntry, ...]
    """Each with the samples that changed."""
    differences: tuple[Difference, ...]
    notes: tuple[str, ...] = ()

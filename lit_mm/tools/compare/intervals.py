"""The 95% interval of the difference between two runs' scores, by a paired bootstrap over images.

Both runs are scored on the same draws of images. The interval is Student's, with the spread of those differences as
its standard error; for a plain mean, that is the interval of the paired t-test.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]
DRAWS = 1000
_MOST_UNITS = 2000
"""More images than this are pooled at random into so many units, which leaves the spread of a score as it is."""


@dataclass(frozen=True)
class Draws:
    units: NDArray[np.int64]
    """For each line, the unit that it is drawn with: its image, or a pool of images."""
    counts: Floats
    """(1 + DRAWS, units): how often each draw holds each unit. The first holds each once, and gives the true score."""
    images: int

    @classmethod
    def of(cls, images: Sequence[object]) -> "Draws":
        """`images` has one for each line. The same lines always get the same draws."""
        numbers: dict[object, int] = {}
        numbered = [numbers.setdefault(image, len(numbers)) for image in images]
        units = np.random.default_rng(0).permutation(len(numbers)) % _MOST_UNITS
        return cls(units[numbered], _counts(min(len(numbers), _MOST_UNITS)), len(numbers))

    def sums(self, lines: Sequence[int], values: Sequence[float]) -> Floats:
        """For each draw, the sum of the values, which belong to these lines."""
        return self.counts @ np.bincount(self.units[lines], values, self.counts.shape[1])

    def units_among(self, lines: Sequence[int]) -> int:
        return len(np.unique(self.units[lines]))


@lru_cache(maxsize=8)
def _counts(units: int) -> Floats:
    drawn = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), DRAWS)
    return np.vstack([np.ones(units), drawn])


@dataclass(frozen=True)
class Drawn:
    """One run's score."""

    values: Floats
    """For each draw. NaN where a draw has nothing that the score is about."""
    units: int
    """How many units bear on it."""
    is_pass_rate: bool = False
    """Whether it is a mean of scores of which most are 0 or 1."""


def interval(first: Drawn, second: Drawn, images: int) -> tuple[float, float] | None:
    """Of the second score minus the first. None where it rests on a single image, or a score is not finite."""
    differences, units = second.values - first.values, max(first.units, second.units)
    if units < 2 or not math.isfinite(differences[0]):
        return None
    variance, limit = np.nanvar(differences[1:], ddof=1) * units / (units - 1), math.inf
    if first.is_pass_rate and second.is_pass_rate:
        # Where few answers changed, their spread says too little: no change in 20 samples would prove the runs equal.
        # So the variance gains that of one more image that got better, and of one that got worse.
        variance, limit = variance + 2 / images**2, 1.0
    margin = stdtrit(units - 1, 0.975) * math.sqrt(variance)
    return float(max(differences[0] - margin, -limit)), float(min(differences[0] + margin, limit))

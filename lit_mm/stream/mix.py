"""One endless stream over several entries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_mm.runtime.seeding import shuffled, stable_hash
from lit_mm.stream.selection import Rows

_WHOLE_SHARE = 1000 * math.lcm(*range(1, 17))
"""The quota of the largest entry. Every number up to 16 divides it, so simple ratios of weights stay exact."""


class Draw(NamedTuple):
    entry: int
    sample: int
    visit: int
    """How many passes over the entry came before."""


def quotas(
    sizes: Sequence[int], weights: Sequence[float] | None, repeats: Sequence[float], temperature: float = 1.0
) -> tuple[tuple[int, ...], int]:
    """Each entry's share of the stream as whole numbers, and the samples in an epoch.

    Without weights or a temperature, an epoch is exactly every sample `repeat` times.
    """
    natural = tuple(max(1, round(size * repeat)) for size, repeat in zip(sizes, repeats, strict=True))
    if weights is None and temperature == 1:
        return natural, sum(natural)
    base = weights or natural
    shares = [(value / max(base)) ** (1 / temperature) for value in base]
    return tuple(max(1, round(share * _WHOLE_SHARE)) for share in shares), sum(natural)


@dataclass(frozen=True)
class Mix:
    """Entries are interleaved evenly, not drawn by chance: any stretch of the stream has the right shares."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    quotas: tuple[int, ...]
    seed: int
    groups: Mapping[str, Sequence[Rows]] = field(default_factory=dict)
    """For each entry that is balanced: its samples by their value of the field."""

    @property
    def shares(self) -> dict[str, float]:
        return {name: quota / sum(self.quotas) for name, quota in zip(self.names, self.quotas, strict=True)}

    def __getitem__(self, position: int) -> Draw:
        rest, entry = sum(self.quotas), 0
        # Each entry takes its positions as Bresenham's line takes its steps, and passes the others on.
        while (taken := position * self.quotas[entry] // rest) == (position + 1) * self.quotas[entry] // rest:
            position, rest, entry = position - taken, rest - self.quotas[entry], entry + 1
        name = self.names[entry]
        if name not in self.groups:
            return Draw(entry, *self._in_passes(taken, self.sizes[entry], name))
        number, earlier_draws = self._in_passes(taken, len(self.groups[name]), name)
        group = self.groups[name][number]
        member, visit = self._in_passes(earlier_draws, len(group), f"{name}/{number}")
        return Draw(entry, int(group[member]), visit)

    def _in_passes(self, taken: int, size: int, name: str) -> tuple[int, int]:
        """Which of `size` things comes after so many were taken, and in which pass. Each pass has its own order."""
        visit, index = divmod(taken, size)
        return shuffled(index, size, stable_hash(self.seed, name, visit)), visit

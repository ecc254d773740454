"""Choose the shots of a few-shot phase, and keep only a phase's objects in each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.boxes import is_hidden, uncovered
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.seeding import ranks, scramble
from lit_mm.samples import Box, Object, Sample


class Shot(NamedTuple):
    """The chosen instances of one category in one sample."""

    pool: int
    row: int
    instances: tuple[int, ...]


Shots = dict[str, list[Shot]]


def instance_hashes(pool: Pool, instances: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Of the sample's key and the box, and so the same however the file orders its records."""
    return pool.key_hash[pool.row[instances]] ^ scramble(pool.box_hash[instances])


def sample_shots(pools: Sequence[Pool], category: str, k: int, seed: int, unit: str) -> list[Shot]:
    """Rank the candidates by a stable hash of seed, category and key, and take the first k.

    So it always ends, never repeats, and a smaller k is inside a larger one.
    """
    ranked: list[tuple[int, int, int, int]] = []
    for number, pool in enumerate(pools):
        instances = pool.instances(category)
        hashes = instance_hashes(pool, instances) if unit == "instance" else pool.key_hash[pool.row[instances]]
        order = ranks(hashes, seed, category, pool.name if len(pools) > 1 else "")
        if len(order) and k:
            distinct = np.sort(order) if unit == "instance" else np.unique(order)
            near = order <= distinct[:k][-1]
            found = zip(order[near].tolist(), pool.row[instances[near]].tolist(), instances[near].tolist(), strict=True)
            ranked += [(rank, number, row, instance) for rank, row, instance in found]
    ranked.sort()
    by_sample: dict[tuple[int, int], list[int]] = {}
    for _, number, row, instance in ranked[:k] if unit == "instance" else ranked:
        by_sample.setdefault((number, row), []).append(instance)
    return [Shot(*place, tuple(instances)) for place, instances in by_sample.items()][:k]


def _boxes(objects: list[Object]) -> list[Box]:
    return [item.box for item in objects if item.box]


@dataclass(frozen=True)
class OnlyCategories:
    """Forget all other objects, and paint those of the `blacked` categories black."""

    kept: tuple[str, ...]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        objects = [item for item in sample.objects if item.category in self.kept or item.is_blind_spot]
        hidden = _boxes([item for item in sample.objects if item.category in self.blacked])
        objects = [item for item in objects if not is_hidden(item.box, hidden)]
        withheld = _boxes([item for item in sample.objects if item.category not in (*self.kept, *self.blacked, "")])
        return replace(sample, objects=tuple(objects), hidden=tuple(hidden), withheld=tuple(withheld))


@dataclass(frozen=True)
class OnlyShots:
    """Keep the `chosen` objects of each sample. The others stay known, so that no answer denies them."""

    chosen: Mapping[str, tuple[int, ...]]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        shots = [sample.objects[number] for number in self.chosen[sample.key]]
        others = [item for number, item in enumerate(sample.objects) if number not in self.chosen[sample.key]]
        hidden = uncovered(_boxes([item for item in others if item.category in self.blacked]), _boxes(shots))
        unlisted = tuple(item for item in others if item.category not in self.blacked)
        return replace(sample, objects=tuple(shots), unlisted=unlisted, hidden=tuple(hidden))

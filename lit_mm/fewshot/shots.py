"""k-shot sampling: rank the candidates by a stable hash of seed, category and key, and take the first k.

So it always ends, never repeats, and a smaller k is inside a larger one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.seeding import ranks, scramble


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

"""Which samples show the same thing: one picture, a copy or sibling of it, or, without a picture, one prompt."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.fewshot.copies import find_near_copies, places_in, same_bytes, stamps_of
from lit_mm.fewshot.likeness import VERSION, clusters
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.cache import cache_key
from lit_mm.sources import storage
from lit_mm.sources.images import original_of
from lit_mm.sources.memo import recall, remember
from lit_mm.sources.storage.local import LOOKUPS, recording

_MOST_SEARCHED_IMAGES, _MOST_SEARCHED_BYTES = 10_000, 1 << 30
"""The search for near copies decodes each image once. Beyond these, that would hold up a first run for minutes."""


class Shown(NamedTuple):
    """One element for each image or video of a pool's samples, in their order, and for each sample without any."""

    rows: NDArray[np.int64]
    things: NDArray[np.uint64]
    """Equal for the same thing, among the pools that were compared."""


class Groups(NamedTuple):
    """For each row of a pool."""

    numbers: NDArray[np.int64]
    """Equal for samples that must stay together, among the pools that were grouped."""
    hashes: NDArray[np.uint64]
    """One for each group, which other groups do not change."""


def things_shown(ours: Sequence[Pool], theirs: Sequence[Pool], *, at_any_cost: bool = False) -> list[Shown]:
    """What each of `ours`, and then each of `theirs`, shows. Copies are looked for between the two sides.

    Remote files are compared by their names alone. The search for near copies is bounded, unless `at_any_cost`.
    The result is remembered, so a later call only checks each file's size and time.
    """
    sides = [[(pool.index.version, pool.rows.tobytes()) for pool in side] for side in (ours, theirs)]
    key = cache_key(VERSION, sides, at_any_cost, _MOST_SEARCHED_IMAGES, _MOST_SEARCHED_BYTES)
    if (known := recall(key)) is not None:
        return [Shown(np.array(rows, np.int64), np.array(things, np.uint64)) for rows, things in known]
    with recording(*LOOKUPS) as recorded:
        found = _compared(ours, theirs, at_any_cost)
    remember(key, [(rows.tolist(), things.tolist()) for rows, things in found], recorded)
    return found


def _compared(ours: Sequence[Pool], theirs: Sequence[Pool], at_any_cost: bool) -> list[Shown]:
    listed = {pool: places_in(pool) for pool in dict.fromkeys([*ours, *theirs])}
    numbers: defaultdict[Hashable, int] = defaultdict(count().__next__)
    places = dict.fromkeys(place for _, found in listed.values() for place in found)
    number_of = {place: numbers[place if place[1] else (original_of(place[0]), place[2])] for place in places}
    stamps = stamps_of(place for place in places if not storage.is_remote(place[0]))
    sides = [{place for pool in side for place in listed[pool][1]} & stamps.keys() for side in (ours, theirs)]
    pairs = [(group[0], other) for group in same_bytes(sides[0], sides[1], stamps) for other in group[1:]]
    pairs += [(place, whole) for place in places if place[2] and (whole := (place[0], place[1], None)) in places]
    size = sum(stamp.size for stamp in stamps.values())
    if at_any_cost or (len(stamps) <= _MOST_SEARCHED_IMAGES and size <= _MOST_SEARCHED_BYTES):
        near = find_near_copies(ours, theirs, among=stamps.keys(), in_crowds=at_any_cost).pairs
        pairs += [(first.place, second.place) for first, second in near]
    thing_of = clusters(len(numbers), [(number_of[first], number_of[second]) for first, second in pairs])

    def shown(pool: Pool) -> Shown:
        rows, found = listed[pool]
        texts = pool.rows[pool.path_hash[pool.rows] == 0]
        pictures = thing_of[[number_of[place] for place in found]].astype(np.uint64)
        prompts = pool.index.numbers("group_hash")[texts]
        return Shown(np.concatenate([np.array(rows, np.int64), texts]), np.concatenate([pictures, prompts]))

    by_pool = {pool: shown(pool) for pool in listed}
    return [by_pool[pool] for pool in (*ours, *theirs)]


def groups_of(pools: Sequence[Pool], named: Sequence[NDArray[np.uint64] | None]) -> list[Groups]:
    """The groups of samples that must stay on one side of a split. The pools' rows are in order.

    Samples go by the first thing that they show, or by the hashes that are `named` for their pool. A group takes the
    hash of its first pool's shortest path, which is the original's, so that a later copy does not move it.
    """
    unnamed = [pool for pool, given in zip(pools, named, strict=True) if given is None]
    shown = dict(zip(unnamed, things_shown(unnamed, unnamed), strict=False))
    hashes, marks, own_marks = [], [], []
    for number, (pool, given) in enumerate(zip(pools, named, strict=True)):
        hashes.append(pool.index.numbers("group_hash")[pool.rows] if given is None else given)
        marks.append(shown[pool].things[np.unique(shown[pool].rows, return_index=True)[1]] if given is None else given)
        own_marks.append(hashes[-1] ^ np.uint64(number))  # One name in two datasets need not be one picture.
    distinct, links = np.unique(np.concatenate([*marks, *own_marks]), return_inverse=True)
    links = links.reshape(2, -1)
    groups = clusters(len(distinct), links.T)[links[0]]
    seniority = [(number, len(text), text) for number, pool in enumerate(pools) for text in pool.locations]
    order = np.array(sorted(range(len(seniority)), key=seniority.__getitem__))
    leaders = order[np.unique(groups[order], return_index=True)[1]]
    group_hashes = np.concatenate(hashes)[leaders][groups]
    ends = np.cumsum([len(pool.rows) for pool in pools])[:-1]
    return list(map(Groups, np.split(groups, ends), np.split(group_hashes, ends)))

"""Training images that are also evaluation images.

A twin has the same bytes. A near copy is re-encoded, resized, flipped or turned.
"""

import json
import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lit_mm.errors import BadSample
from lit_mm.fewshot.likeness import HASH_BYTES, TURNS, VERSION, Hashes, close_pairs, hashes_of, is_same_picture
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.cache import Store, cache_key
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef
from lit_mm.sources import storage

ADVICE = "Take one image of each pair out of its dataset, or the scores may flatter the model."
_BLANK, _UNREADABLE = b"blank", b"unreadable"
"""What is remembered in place of a hash."""
_SAME, _OTHER = b"same", b"other"
_CACHE_BYTES = 1 << 30
_SCHEMA = pa.schema({"key": pa.uint64(), "value": pa.binary()})
_THREADS = min(os.cpu_count() or 1, 8)


class OutOfTime(Exception):
    """The search has stopped. Its work so far is remembered, and the message says how far it came."""


class Use(NamedTuple):
    """An image, and the first sample that has it."""

    image: ImageRef
    pool: Pool
    row: int
    identity: int
    """It changes when the image's file does."""

    def __str__(self) -> str:
        sample, place = self.pool.index[self.row], (self.image.path, self.image.span)
        return str(next(image for image in (*sample.images, *sample.parallels) if (image.path, image.span) == place))


class NearCopies(NamedTuple):
    pairs: list[tuple[Use, Use]]
    """A training image and the evaluation image that it copies."""
    blank: int
    unreadable: int

    @property
    def passed_over(self) -> str | None:
        counts = {"nearly blank": self.blank, "missing or damaged": self.unreadable}
        named = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        return f"{named} images were left out of the search for near copies." if named else None


class _Hashed(NamedTuple):
    uses: list[Use]
    hashes: Hashes
    """Those of each image's turns follow one another."""
    blank: int
    unreadable: int


@contextmanager
def remembered(*name: str | int) -> Iterator[dict[int, bytes]]:
    """Yield the results that the cache holds under this name. What the block adds is kept even if it is interrupted."""
    store, key = Store("copies", _CACHE_BYTES), cache_key(*name)

    def read() -> dict[int, bytes]:
        table = pa.ipc.read_record_batch(content, _SCHEMA) if (content := store.read(key)) else _SCHEMA.empty_table()
        return dict(zip(table["key"].to_pylist(), table["value"].to_pylist(), strict=True))

    known = read()
    before = len(known)
    try:
        yield known
    finally:
        if len(known) > before:
            merged = read() | known  # Another job may have added to it meanwhile.
            table = pa.record_batch([list(merged), list(merged.values())], schema=_SCHEMA)
            store.keep(key, table.serialize().to_pybytes())


def _first_images(pools: Sequence[Pool]) -> Iterator[ImageRef]:
    for pool in pools:
        for locations in set(pool.index.column("locations").take(pool.rows).to_pylist()):
            for path, span in json.loads(locations)[:1]:
                yield ImageRef(path, span=span and tuple(span))


def _by_size(pools: Sequence[Pool]) -> dict[int, set[ImageRef]]:
    found = defaultdict(set)
    for image in _first_images(pools):
        found[image.span[1] if image.span else storage.size(image.path)].add(image)
    found.pop(0, None)
    return found


def _digest(image: ImageRef) -> bytes:
    return blake2b(storage.read_bytes(image.path, image.span), digest_size=16).digest()


def find_twins(training: Sequence[Pool], testing: Sequence[Pool]) -> list[tuple[ImageRef, ImageRef]]:
    """Each training image whose bytes are those of a test image, with that image. Only files of equal size are read."""
    theirs = _by_size(testing)
    ours = _by_size(training) if theirs else {}
    twins = []
    for size in ours.keys() & theirs.keys():
        twins += [(image, image) for image in ours[size] & theirs[size]]
        if others := ours[size] - theirs[size]:
            known = {_digest(image): image for image in theirs[size]}
            twins += [(image, known[digest]) for image in others if (digest := _digest(image)) in known]
    return sorted(twins, key=lambda pair: (pair[0].path, pair[0].span or ()))


def _images(pool: Pool) -> Iterator[tuple[ImageRef, int]]:
    rows = pool.rows.tolist()
    if "videos" in pool.index.summary.provides:  # The locations do not tell a video from an image.
        yield from ((ImageRef(image.path, span=image.span), row) for row in rows for image in pool.index[row].images)
        return
    for row, locations in zip(rows, pool.index.column("locations").take(pool.rows).to_pylist(), strict=True):
        yield from ((ImageRef(path, span=span and tuple(span)), row) for path, span in json.loads(locations))


def _home(pool: Pool) -> str:
    """The folder of the source's first image. It names what is remembered, whichever rows an entry takes."""
    places = (place for locations in pool.index.column("locations") for place in json.loads(locations.as_py()))
    return storage.parent(next(places, [""])[0])


def _hash(turns: int, use: Use) -> bytes:
    try:
        return hashes_of(use.image, turns) or _BLANK
    except BadSample:
        return _UNREADABLE


def _hash_pool(uses: list[Use], turns: int, deadline: float) -> list[bytes]:
    pool = uses[0].pool
    # Opening an image swaps the warning filters, and threads would put them back in the wrong order.
    with (
        remembered(VERSION, "hashes", turns, _home(pool)) as known,
        warnings.catch_warnings(),
        ThreadPoolExecutor(_THREADS) as threads,
    ):
        new, step = [use for use in uses if use.identity not in known], 8 * _THREADS
        for start in range(0, len(new), step):
            if time.monotonic() > deadline:
                raise OutOfTime(f"with {len(new) - start:,} images of {pool.name} still to read")
            part = new[start : start + step]
            known.update(zip((use.identity for use in part), threads.map(partial(_hash, turns), part), strict=True))
        return [known[use.identity] for use in uses]


def _hashed(pools: Sequence[Pool], turns: int, skipped: Collection[ImageRef], deadline: float) -> _Hashed:
    seen, stamp = set(skipped), cache(storage.stamp)
    uses: list[Use] = []
    values: list[bytes] = []
    for pool in pools:
        fresh = []
        for image, row in _images(pool):
            if time.monotonic() > deadline:
                raise OutOfTime(f"while it listed the images of {pool.name}")
            if image not in seen:
                seen.add(image)
                fresh.append(Use(image, pool, row, stable_hash(image.path, str(image.span), stamp(image.path))))
        uses += fresh
        values += _hash_pool(fresh, turns, deadline) if fresh else []
    usable = [number for number, value in enumerate(values) if value not in (_BLANK, _UNREADABLE)]
    hashes = np.frombuffer(b"".join(values[number] for number in usable), np.uint8).reshape(-1, HASH_BYTES)
    return _Hashed([uses[number] for number in usable], hashes, values.count(_BLANK), values.count(_UNREADABLE))


def _verdict(ours: Use, theirs: Use, turn: int) -> bytes:
    if ours.image == theirs.image:
        return _SAME
    try:
        return _SAME if is_same_picture(ours.image, theirs.image, turn) else _OTHER
    except BadSample:  # It was changed or removed since it was hashed.
        return _OTHER


def _confirmed(ours: _Hashed, theirs: _Hashed, deadline: float) -> list[tuple[Use, Use]]:
    candidates = close_pairs(ours.hashes, theirs.hashes).tolist()
    pairs: dict[tuple[int, int], tuple[Use, Use]] = {}
    with remembered(VERSION, "verdicts", _home(theirs.uses[0].pool)) as known:
        for done, (our_number, their_hash) in enumerate(candidates):
            their_number, turn = divmod(their_hash, len(TURNS))
            if (our_number, their_number) in pairs:
                continue
            first, second = ours.uses[our_number], theirs.uses[their_number]
            key = stable_hash(first.identity, second.identity, turn)
            if key not in known:
                if time.monotonic() > deadline:
                    raise OutOfTime(f"with {len(candidates) - done:,} likely pairs still to compare")
                known[key] = _verdict(first, second, turn)
            if known[key] == _SAME:
                pairs[our_number, their_number] = first, second
    return list(pairs.values())


def find_near_copies(
    training: Sequence[Pool], testing: Sequence[Pool], twins: Collection[ImageRef] = (), seconds: float = math.inf
) -> NearCopies:
    """`twins` are training images that are known to be evaluation images. Raises `OutOfTime` after about `seconds`."""
    deadline = time.monotonic() + seconds
    theirs = _hashed(testing if training else (), len(TURNS), (), deadline)
    ours = _hashed(training if theirs.uses else (), 1, twins, deadline)
    pairs = _confirmed(ours, theirs, deadline) if ours.uses else []
    return NearCopies(pairs, ours.blank + theirs.blank, ours.unreadable + theirs.unreadable)

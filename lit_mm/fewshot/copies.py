"""Training images that are also evaluation images.

A twin has the same bytes. A near copy is re-encoded, resized, flipped or turned.
"""

import json
import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_mm.errors import BadSample, DataError
from lit_mm.fewshot.likeness import (
    HASH_BYTES,
    METHODS,
    TURNS,
    VERSION,
    close_pairs,
    clusters,
    hashes_of,
    is_same_picture,
)
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.cache import Store, cache_key
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef
from lit_mm.sources import storage
from lit_mm.sources.headers import pages_of
from lit_mm.sources.images import PAGE_MARK, named_pages
from lit_mm.sources.storage.ranges import Span

ADVICE = "Take one image of each pair out of its dataset, or the scores may flatter the model."
Place = tuple[str, Span | None, int | None]
"""A file, where in it an image lies if it holds many, and the page, unless all are meant."""
_TAIL_BYTES = 1024
_CROWD = 8
"""More look-alikes than this, or than half of all images, are taken for one layout or scene, and not for copies."""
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

    @property
    def place(self) -> Place:
        return self.image.path, self.image.span, self.image.page

    def __str__(self) -> str:
        sample = self.pool.index[self.row]
        image = next(item for item in (*sample.images, *sample.parallels) if (item.path, item.span) == self.place[:2])
        return str(image) + f"{PAGE_MARK}{self.image.page}" * bool(self.image.page)


class Stamp(NamedTuple):
    size: int
    text: str
    """It changes when the file does."""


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
    hashes: NDArray[np.uint8]
    """(N, methods, 32). Those of each image's turns follow one another."""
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


def places_in(pool: Pool) -> tuple[list[int], list[Place]]:
    """For each image, named page or video of the pool's samples: its row, and its place."""
    rows, places = [], []
    for row, files in zip(pool.rows.tolist(), json.loads(f"[{','.join(pool.locations)}]"), strict=True):
        for path, span, *pages in files:
            for page in pages or [None]:
                rows.append(row)
                places.append((path, span and tuple(span), page))
    return rows, places


def stamps_of(places: Iterable[Place]) -> dict[Place, Stamp]:
    """Of those that exist and are not empty."""
    stamps, of_file = {}, cache(storage.size_and_stamp)
    for path, span, page in places:
        size, text = of_file(path)
        if size:
            stamps[path, span, page] = Stamp(span[1] if span else size, text)
    return stamps


def same_bytes(ours: Set[Place], theirs: Set[Place], stamps: Mapping[Place, Stamp]) -> list[list[Place]]:
    """Groups of places with equal bytes, each with one from either side.

    Only files of equal size are opened, and only those that also end alike are read whole.
    """

    def divided(groups: Iterable[Iterable[Place]], by: Callable[[Place], object]) -> list[list[Place]]:
        parts = defaultdict(list)
        for number, group in enumerate(groups):
            for place in group:
                parts[number, by(place)].append(place)
        several = (part for part in parts.values() if len(part) > 1)
        return [part for part in several if not (ours.isdisjoint(part) or theirs.isdisjoint(part))]

    def digest(length: int, place: Place) -> bytes:
        key = stable_hash(*map(str, place[:2]), stamps[place].text, length)
        if key not in known:
            known[key] = _digest_of_end(place, stamps[place].size, length)
        return known[key] or str(place).encode()

    groups = divided([ours | theirs], lambda place: (stamps[place].size, place[2]))
    if not groups:
        return []
    with remembered("digests", storage.parent(min(place[0] for place in theirs))) as known:
        groups = divided(groups, partial(digest, _TAIL_BYTES))
        return divided(groups, lambda place: digest(stamps[place].size, place))


def _digest_of_end(place: Place, size: int, length: int) -> bytes:
    """Of the last `length` of its `size` bytes. Empty for what is no whole file, such as a folder of frames."""
    (path, span, _), length = place, min(length, size)
    try:
        if span:
            end = storage.read_bytes(path, (span[0] + size - length, length))
        else:
            with storage.open_file(path) as file:
                file.seek(size - length)
                end = file.read()
    except (FileNotFoundError, DataError):
        return b""
    return blake2b(end, digest_size=16).digest()


def find_twins(training: Sequence[Pool], testing: Sequence[Pool]) -> list[tuple[ImageRef, ImageRef]]:
    """Each training image whose bytes are those of a test image, with that image. Remote ones are compared too."""
    theirs = stamps_of(place for pool in testing for place in places_in(pool)[1])
    ours = stamps_of(place for pool in training if theirs for place in places_in(pool)[1])
    twins: dict[Place, Place] = {}
    for group in same_bytes(ours.keys(), theirs.keys(), ours | theirs):
        twins |= dict.fromkeys(ours.keys() & group, min(theirs.keys() & group, key=str))
    twins |= {place: place for place in ours.keys() & theirs.keys()}
    return [(_image_at(place), _image_at(twins[place])) for place in sorted(twins, key=str)]


def _image_at(place: Place) -> ImageRef:
    return ImageRef(place[0], span=place[1], page=place[2])


def _images(pool: Pool) -> Iterator[tuple[Place, int]]:
    if "videos" in pool.index.summary.provides:  # The locations do not tell a video from an image.
        images = ((image, row) for row in pool.rows.tolist() for image in pool.index[row].images)
        return (((image.path, image.span, page), row) for image, row in images for page in named_pages(image) or [None])
    rows, places = places_in(pool)
    return zip(places, rows, strict=True)


def _home(pool: Pool) -> str:
    """The folder of the source's first image. It names what is remembered, whichever rows an entry takes."""
    texts = (locations.as_py().partition("\n")[0] for locations in pool.index.column("locations"))
    places = (place for text in texts for place in json.loads(text))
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


def _hashed(pools: Sequence[Pool], turns: int, is_wanted: Callable[[Place], bool], deadline: float) -> _Hashed:
    seen, stamp = set(), cache(storage.stamp)
    uses: list[Use] = []
    values: list[bytes] = []
    for pool in pools:
        fresh = []
        for place, row in _images(pool):
            if time.monotonic() > deadline:
                raise OutOfTime(f"while it listed the images of {pool.name}")
            if place not in seen and is_wanted(place):
                seen.add(place)
                fresh.append(Use(_image_at(place), pool, row, stable_hash(*map(str, place), stamp(place[0]))))
        uses += fresh
        values += _hash_pool(fresh, turns, deadline) if fresh else []
    usable = [number for number, value in enumerate(values) if value not in (_BLANK, _UNREADABLE)]
    joined = np.frombuffer(b"".join(values[number] for number in usable), np.uint8)
    hashes = joined.reshape(-1, len(METHODS), HASH_BYTES)
    return _Hashed([uses[number] for number in usable], hashes, values.count(_BLANK), values.count(_UNREADABLE))


def _verdict(ours: Use, theirs: Use, turn: int) -> bytes:
    if ours.image == theirs.image:
        return _SAME
    try:
        pages = zip(pages_of(ours.image), pages_of(theirs.image), strict=False)  # Only the first ones were hashed.
        return _SAME if all(is_same_picture(first, second, turn) for first, second in pages) else _OTHER
    except BadSample:  # It was changed or removed since it was hashed.
        return _OTHER


def _outside_crowds(candidates: NDArray[np.int64], ours: _Hashed, theirs: _Hashed) -> NDArray[np.int64]:
    identities = np.array([use.identity for use in (*ours.uses, *theirs.uses)], np.uint64)
    distinct, numbers = np.unique(identities, return_inverse=True)
    our_images, their_images = candidates[:, 0], len(ours.uses) + candidates[:, 1] // len(TURNS)
    pairs = np.stack([numbers[our_images], numbers[their_images]], axis=1)
    cluster = clusters(len(distinct), pairs)
    return candidates[np.bincount(cluster)[cluster[pairs[:, 0]]] <= min(_CROWD, len(distinct) / 2)]


def _confirmed(ours: _Hashed, theirs: _Hashed, in_crowds: bool, deadline: float) -> list[tuple[Use, Use]]:
    candidates = []
    for method in range(len(METHODS)):
        close = close_pairs(ours.hashes[:, method], theirs.hashes[:, method])
        candidates += (close if in_crowds else _outside_crowds(close, ours, theirs)).tolist()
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
    training: Sequence[Pool],
    testing: Sequence[Pool],
    twins: Collection[ImageRef] = (),
    seconds: float = math.inf,
    *,
    among: Collection[Place] | None = None,
    in_crowds: bool = True,
) -> NearCopies:
    """`twins` are training images that are known to be evaluation images. Raises `OutOfTime` after about `seconds`.

    Only the images at the places `among` are looked at, if those are given.
    """
    deadline, known = time.monotonic() + seconds, {(image.path, image.span, image.page) for image in twins}

    def is_wanted(place: Place) -> bool:
        return among is None or place in among

    theirs = _hashed(testing if training else (), len(TURNS), is_wanted, deadline)
    if training is testing:
        ours = _Hashed(theirs.uses, theirs.hashes[:: len(TURNS)], 0, 0)
    else:
        ours = _hashed(training if theirs.uses else (), 1, lambda at: is_wanted(at) and at not in known, deadline)
    pairs = _confirmed(ours, theirs, in_crowds, deadline) if ours.uses else []
    return NearCopies(pairs, ours.blank + theirs.blank, ours.unreadable + theirs.unreadable)

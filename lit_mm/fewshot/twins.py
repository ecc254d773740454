"""Images that are in two sets, by their bytes and not only by their names."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from lit_mm.fewshot.pools import Pool
from lit_mm.samples import ImageRef
from lit_mm.sources import storage


def _images(pools: Sequence[Pool]) -> Iterator[ImageRef]:
    for pool in pools:
        for locations in set(pool.index.column("locations").take(pool.rows).to_pylist()):
            for path, span in json.loads(locations)[:1]:
                yield ImageRef(path, span=span and tuple(span))


def _by_size(pools: Sequence[Pool]) -> dict[int, set[ImageRef]]:
    found = defaultdict(set)
    for image in _images(pools):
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

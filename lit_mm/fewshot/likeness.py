"""Whether two images are one picture: a perceptual hash proposes a pair, and their pixels decide."""

import cv2
import imagehash
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lit_mm.samples import ImageRef
from lit_mm.sources.headers import sized
from lit_mm.vision.decoding import decode

VERSION = f"2-{imagehash.__version__}"
"""Raise it with any change that gives other hashes or verdicts, as those are remembered."""
HASH_BYTES = 32
METHODS = (imagehash.phash, imagehash.dhash)
"""The first tells look-alikes apart better, but of a smooth picture it hashes mostly noise."""
TURNS = (None, *Image.Transpose)
"""The eight ways to flip and turn an image. They include each EXIF orientation, so images are taken as stored."""
_HASHED_SIDE = 64
_FLAT = 2.0
"""The standard deviation of grey levels below which a hash would describe only noise."""
_COMPARED_SIDES = (16, 128)
_MOST_CHECKED_SIDE = 1024
_COLOUR_TOLERANCE = 32.0
"""Of 255, at any place. It tells drawings apart that differ in one shape or colour."""
_DETAIL_TOLERANCE = 0.35
"""The difference of the fine detail, as a share of that detail. It tells pages of one layout apart."""
_NOISE = 0.3
"""Of 255. Compression leaves so much fine detail in a smooth picture that has none."""
Hashes = NDArray[np.uint8]
"""(N, 32)."""

RADIUS = 40
"""Of 256 bits. Unrelated photographs differ in about 128."""
CLOSEST = 4
_CROWD = 16
"""How many hashes with the same three bytes one hash meets. Without a limit, look-alikes would cost all pairs."""
_BITS = np.array([value.bit_count() for value in range(256)], np.uint8)


def _shrunk(image: ImageRef, side: int, least_decoded: int) -> Image.Image:
    pixels, to_upright = decode(image, least_decoded / min(image.size))
    reduction = np.abs(to_upright[:2, :2]).max()
    stored = image.size if to_upright[0, 0] else image.size[::-1]
    # A reduced JPEG ends in a partly filled row and column, which would shift it against its copy.
    width, height = (length / reduction for length in stored)
    box = (0, 0, min(width, pixels.shape[1]), min(height, pixels.shape[0]))
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR, box)


def _turned(picture: Image.Image, turn: int) -> Image.Image:
    method = TURNS[turn]
    return picture if method is None else picture.transpose(method)


def hashes_of(image: ImageRef, turns: int) -> bytes | None:
    """256 bits by each of `METHODS` under each of the first `turns` of `TURNS`. None if the image is nearly blank."""
    small = _shrunk(sized(image), _HASHED_SIDE, _HASHED_SIDE)
    # A shape that is as bright as its background shows only in a colour channel.
    grey = next((band for band in (small.convert("L"), *small.split()) if np.asarray(band).std() >= _FLAT), None)
    if grey is None:
        return None
    hashes = [method(_turned(grey, turn), hash_size=16).hash for turn in range(turns) for method in METHODS]
    return np.packbits(hashes).tobytes()


def _sorted_keys(hashes: Hashes, first_byte: int) -> tuple[NDArray[np.uint32], NDArray[np.intp]]:
    high, middle, low = (hashes[:, (first_byte + step) % 32].astype(np.uint32) for step in (0, 11, 22))
    keys = np.asarray(high << 16 | middle << 8 | low, np.uint32)
    order = np.argsort(keys)
    return keys[order], order


def _closest(found: NDArray[np.int64]) -> NDArray[np.int64]:
    """Of rows of (ours, distance, theirs), each hash's `CLOSEST` different ones, in order."""
    found = found[np.lexsort(found.T[::-1])]
    found = found[np.diff(found, axis=0, prepend=-1).any(axis=1)]
    place = np.arange(len(found)) - np.searchsorted(found[:, 0], found[:, 0])
    return found[place < CLOSEST]


def close_pairs(ours: Hashes, theirs: Hashes) -> NDArray[np.int64]:
    """(P, 2): numbers of hashes within `RADIUS`. Each of `ours` has at most `CLOSEST`, the nearest first.

    Only hashes that agree in three chosen bytes are compared, for 32 such choices. Each byte is in three of them, so a
    pair that differs in at most 10 bits always agrees in one, and a pair that differs in 20 nearly always does.
    """
    found = np.zeros((0, 3), np.int64)
    for first_byte in range(32):
        our_keys, our_order = _sorted_keys(ours, first_byte)
        their_keys, their_order = _sorted_keys(theirs, first_byte)
        start = np.searchsorted(their_keys, our_keys)
        count = np.searchsorted(their_keys, our_keys, side="right") - start
        parts = [found]
        for step in range(min(_CROWD, count.max(initial=0))):
            met = np.flatnonzero(count > step)
            # Each choice of bytes meets another part of a crowd.
            left, right = our_order[met], their_order[start[met] + (first_byte * _CROWD + step) % count[met]]
            distance = _BITS[ours[left] ^ theirs[right]].sum(axis=1, dtype=np.int64)
            parts.append(np.stack([left, distance, right], axis=1)[distance <= RADIUS])
        found = _closest(np.concatenate(parts))
    return found[:, ::2]


def clusters(count: int, pairs: ArrayLike) -> NDArray[np.int64]:
    """For each of `count` items a number from 0 up, which it shares with all that a chain of `pairs` links it to."""
    first, second = np.asarray(pairs, np.int64).reshape(-1, 2).T
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _blurred(pixels: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), sigma), np.float32)


def is_same_picture(first: ImageRef, second: ImageRef, turn: int) -> bool:
    """Compare `first` with `second` under one of `TURNS`, at a size at which compression leaves little trace."""
    first, second = sized(first), sized(second)
    least, most = _COMPARED_SIDES
    side = max(least, min(most, min(*first.size, *second.size) // 2))
    ours, theirs = (_shrunk(image, side, 2 * side) for image in (first, second))
    colours = [_blurred(np.asarray(picture, np.float32), 1) for picture in (ours, _turned(theirs, turn))]
    if np.abs(colours[0] - colours[1]).max() > _COLOUR_TOLERANCE:
        return False
    greys = [colour.mean(axis=2) for colour in colours]
    details = np.array([grey - _blurred(grey, 2) for grey in greys])
    allowed = max(_DETAIL_TOLERANCE**2 * np.square(details).mean(), _NOISE**2)
    return bool(np.square(details[0] - details[1]).mean() <= allowed) and _agree_in_small_print(first, second, turn)


def _agree_in_small_print(first: ImageRef, second: ImageRef, turn: int) -> bool:
    """Pages of one form may differ in a few digits. Resampling blurs those, so other sizes are compared at half."""
    side = min(*first.size, *second.size) // (1 if sorted(first.size) == sorted(second.size) else 2)
    side = max(1, min(side, _MOST_CHECKED_SIDE))
    ours, theirs = (_shrunk(image, side, 2 * side).convert("L") for image in (first, second))
    difference = np.asarray(ours, np.float32) - np.asarray(_turned(theirs, turn), np.float32)
    return bool(np.abs(_blurred(difference, 1)).max() <= _COLOUR_TOLERANCE)

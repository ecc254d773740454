"""Hashes, generators and shuffles that are the same in every process, on every machine and in every release."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
_MASK = 2**64 - 1


def stable_hash(*parts: str | int) -> int:
    """64 bits that depend on the parts alone."""
    text = "\x1f".join(map(str, parts))
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


def generator(*parts: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(stable_hash(*parts)))


def pick(rng: np.random.Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def scramble(word: Any) -> Any:
    """SplitMix64's finaliser: a one-to-one mix of 64-bit words, for an int or a whole array."""
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK
    return word ^ (word >> 31)


def ranks(hashes: NDArray[np.uint64], *salt: str | int) -> NDArray[np.uint64]:
    """A sort key per hash. Sorting by it is a seeded shuffle in which no item's place depends on the others."""
    return scramble(hashes ^ np.uint64(stable_hash(*salt)))


def shuffled(index: int, size: int, key: int) -> int:
    """Where a permutation of `range(size)`, chosen by the 64-bit `key`, sends `index`. There is no buffer to save.

    A Feistel network permutes the next power of four; applying it until the result is in range permutes the range.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(1, 7 if half > 4 else 17):  # Narrow halves need more rounds to mix.
            left, right = right, left ^ (scramble(key ^ (turn << 58) ^ right) & mask)
        index = (left << half) | right
        if index < size:
            return index

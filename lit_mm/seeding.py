"""Hashes and generators that are the same in every process, on every machine and in every release."""

from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def stable_hash(*parts: str | int) -> int:
    """64 bits that depend on the parts alone."""
    text = "\x1f".join(map(str, parts))
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


def generator(*parts: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(stable_hash(*parts)))


def scramble(word: Any) -> Any:
    """SplitMix64's finaliser: a one-to-one mix of 64-bit words, for an int or a whole array."""
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK
    return word ^ (word >> 31)


def ranks(hashes: NDArray[np.uint64], *salt: str | int) -> NDArray[np.uint64]:
    """A sort key per hash. Sorting by it is a seeded shuffle in which no item's place depends on the others."""
    return scramble(hashes ^ np.uint64(stable_hash(*salt)))

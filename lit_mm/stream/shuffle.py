"""Shuffling as a function from index to index, so there is no buffer to keep or save."""

from lit_mm.seeding import scramble


def shuffled(index: int, size: int, key: int) -> int:
    """Where a permutation of `range(size)`, chosen by the 64-bit `key`, sends `index`.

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

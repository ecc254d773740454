from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from lit_mm.runtime.seeding import shuffled
from lit_mm.stream.mix import Mix, quotas


@given(st.integers(1, 600), st.integers(0, 2**64 - 1))
def test_shuffling_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_each_place_is_equally_likely():
    from lit_mm.runtime.seeding import stable_hash

    counts = Counter((shuffled(0, 5, key), shuffled(1, 5, key)) for key in map(stable_hash, range(10_000)))
    assert len(counts) == 20 and min(counts.values()) > 400 and max(counts.values()) < 600


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 10**12))
def test_any_epoch_holds_each_sample_once(sizes, epoch):
    shares, total = quotas(sizes, None, [1] * len(sizes))
    mix = Mix(tuple(map(str, range(len(sizes)))), tuple(sizes), shares, 0)
    drawn = sorted(mix[position] for position in range(epoch * total, (epoch + 1) * total))
    assert drawn == [(entry, sample, epoch) for entry, size in enumerate(sizes) for sample in range(size)]


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.integers(0, 10**9))
def test_any_stretch_has_the_weights_shares(weights, start):
    sizes = (7,) * len(weights)
    mix = Mix(tuple("abcde"[: len(weights)]), sizes, quotas(sizes, weights, [1] * len(weights))[0], 0)
    counts = Counter(mix[position].entry for position in range(start, start + 200))
    assert all(abs(counts[n] - 200 * weight / sum(weights)) < len(weights) for n, weight in enumerate(weights))

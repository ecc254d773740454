"""Which of a source's samples an entry uses. Every choice goes by stable hashes, so order in the file is no matter."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, unknown
from lit_mm.runtime.seeding import ranks, stable_hash
from lit_mm.sources.conditions import record_of, values_of
from lit_mm.sources.index.table import Index
from lit_mm.sources.parsing.records import Record

Rows = NDArray[np.int64]


def field_hashes(index: Index, rows: Rows, name: str) -> NDArray[np.uint64]:
    """Of each sample's value of the field. A record's `id` has become its key."""
    samples = map(index.__getitem__, rows.tolist())
    values = (field_of({"id": sample.key, **sample.fields}, name, sample.key) for sample in samples)
    return np.array([stable_hash(str(value)) for value in values], np.uint64)


def grouped_by(index: Index, rows: Rows, name: str) -> list[Rows]:
    """The places in `rows` for each value of the field. A sample with several values is in the group of each."""
    groups = defaultdict(list)
    for place, row in enumerate(rows.tolist()):
        for value in values_of(record_of(index[row]), name):
            groups[value].append(place)
    if set(groups) == {""}:
        raise ConfigError(f"balance_by: {unknown('field', name, record_of(index[int(rows[0])]).values)}")
    return [np.array(groups[value], np.int64) for value in sorted(groups)]


def field_of(fields: Mapping[str, object], name: str, key: str) -> object:
    if not Record(fields).has(name):
        raise ConfigError(f"sample {key}: {unknown('field', name, fields)}")
    return Record(fields).get(name)


def hold_out(groups: NDArray[np.uint64], amount: float) -> NDArray[np.bool_]:
    """Whether each sample is held out. `amount` is a share of the groups, or a least count of samples."""
    order = ranks(groups, "holdout")
    distinct, sizes = np.unique(order, return_counts=True)
    if len(distinct) < 2 or amount >= len(groups):
        raise ConfigError(
            f"holdout={amount} leaves nothing to train on: {len(groups)} samples, {len(distinct)} groups. "
            "Samples of one image or prompt, or of its copies, are one group, unless `group_by` names a field."
        )
    held = np.count_nonzero(distinct / 2**64 < amount) if amount < 1 else np.cumsum(sizes).searchsorted(amount) + 1
    return order < distinct[min(max(int(held), 1), len(distinct) - 1)]


def limited(index: Index, rows: Rows, limit: int) -> Rows:
    """A fixed subset, in the file's order. A smaller limit is inside a larger one."""
    return np.sort(rows[np.argsort(ranks(index.numbers("key_hash")[rows], "limit"))[:limit]])

"""Which of a source's samples an entry uses. Every choice goes by stable hashes, so order in the file is no matter."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, unknown
from lit_mm.runtime.seeding import ranks, stable_hash
from lit_mm.samples import Message, after_last_question
from lit_mm.sources.index.table import Index
from lit_mm.sources.parsing.records import Record

Rows = NDArray[np.int64]


def group_hashes(index: Index, group_by: str | None, pairs: bool = False) -> NDArray[np.uint64]:
    """Equal for samples that must stay on one side of a split.

    Images go by file name, so that two entries over the same images hold out the same ones; by their whole name
    only where one file name serves several images. Preference `pairs` without an image go by their prompt.
    """
    if group_by is not None:
        return np.array(
            [stable_hash(str(field_of(sample.fields, group_by, sample.key))) for sample in index], np.uint64
        )
    files = index.numbers("file_hash")
    if len(np.unique(files)) < len(np.unique(index.numbers("path_hash"))):
        files = index.numbers("name_hash")
    groups = np.where(files == 0, index.numbers("key_hash"), files)
    for row in np.flatnonzero(files == 0).tolist() if pairs else ():
        groups[row] = _prompt_hash(index[row].turns)
    return groups


def _prompt_hash(turns: Sequence[Message]) -> int:
    return stable_hash(*(turn.text.strip() for turn in turns[: after_last_question(turns)]))


def field_of(fields: Mapping[str, object], name: str, key: str) -> object:
    if not Record(fields).has(name):
        raise ConfigError(f"sample {key}: {unknown('field', name, fields)}")
    return Record(fields).get(name)


def hold_out(groups: NDArray[np.uint64], amount: float) -> tuple[Rows, Rows]:
    """Rows to train on and rows held out. `amount` is a share of the groups, or a least count of samples."""
    order = ranks(groups, "holdout")
    distinct, sizes = np.unique(order, return_counts=True)
    if len(distinct) < 2 or amount >= len(groups):
        raise ConfigError(
            f"holdout={amount} leaves nothing to train on: {len(groups)} samples, {len(distinct)} groups."
        )
    held = np.count_nonzero(distinct / 2**64 < amount) if amount < 1 else np.cumsum(sizes).searchsorted(amount) + 1
    out = order < distinct[min(max(int(held), 1), len(distinct) - 1)]
    return np.flatnonzero(~out), np.flatnonzero(out)


def limited(index: Index, rows: Rows, limit: int) -> Rows:
    """A fixed subset, in the file's order. A smaller limit is inside a larger one."""
    return np.sort(rows[np.argsort(ranks(index.numbers("key_hash")[rows], "limit"))[:limit]])

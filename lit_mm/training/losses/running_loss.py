"""The training loss of each entry, summed on the device until it is logged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_mm.batches.batch import Batch


def add_by_entry(totals: Tensor, names: Sequence[str], batch: Batch, *columns: Tensor) -> None:
    """Add each sample's values, such as its loss and its terms, to its entry's row of `totals`: (names, columns)."""
    of_samples = torch.stack([column.detach() for column in columns], dim=1).to(totals.dtype)
    of_entries = totals.new_zeros(len(batch.entries), len(columns))
    of_entries.index_add_(0, batch.prepared["sample_entries"], of_samples)
    for name, own in zip(batch.entries, of_entries, strict=True):
        totals[names.index(name)].add_(own)

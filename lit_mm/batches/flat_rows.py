"""A batch as one row: its samples end to end, without the padding between them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.families.family import boundary_inputs

_LEAST_STEP = 512
_LEAST_BOUNDARIES = 16
_TOKENS_PER_BOUNDARY = 256
"""With samples that are longer than this on average, a row's length alone decides the number of its boundaries."""


class FlatRow(NamedTuple):
    inputs: dict[str, Any]
    """The keyword arguments of the model, for an attention that takes the samples' boundaries."""
    loss_places: Tensor
    """Where the batch's supervised tokens are in the row."""


def bucket(tokens: int) -> int:
    """The next of a few lengths: a multiple of 512 up to 4,096, and four for each doubling from there."""
    step = max(_LEAST_STEP, 2 ** (tokens.bit_length() - 3))
    return -(-tokens // step) * step


def flat_row(batch: Batch, dtype: torch.dtype, fixed_up_to: int | None = None) -> FlatRow:
    """Gather the row on the batch's device, without waiting for it.

    Where shapes must recur, as for CUDA graphs, `fixed_up_to` is the most tokens of a sample. The row is then padded
    to its `bucket`, and its boundaries to a round number.
    """
    places, ends = batch.prepared["flat_places"], batch.prepared["flat_ends"]
    length, longest = len(places), max(batch.spans)
    if fixed_up_to:
        length = bucket(length)
        longest = max(longest, min(length, max(fixed_up_to, length // 4, _LEAST_STEP)))
        room = max(_LEAST_BOUNDARIES, length // _TOKENS_PER_BOUNDARY, 2 ** len(ends).bit_length())
        ends = pad(ends, (0, room - len(ends)), value=length)

    def flat(values: Tensor, padding: int = 0) -> Tensor:
        """From (..., rows, width) to (..., 1, length)."""
        return pad(values.flatten(-2).index_select(-1, places), (0, length - len(places)), value=padding).unsqueeze(-2)

    prepared = {**batch.prepared, "sample_ends": ends}
    if "position_ids" in prepared:
        prepared["position_ids"] = flat(prepared["position_ids"])
    rows = replace(
        batch.token_rows(batch.images),
        input_ids=flat(batch.input_ids, batch.pad_id),
        attention_mask=flat(batch.attention_mask),
        labels=flat(batch.labels, IGNORE),
        packed_positions=flat(batch.position_ids),
        lengths=[batch.spans],
        prepared=prepared,
    )
    inputs = batch.layout.inputs(rows, dtype) | boundary_inputs(ends, longest)
    return FlatRow(inputs, torch.searchsorted(places, batch.prepared["loss_places"]))

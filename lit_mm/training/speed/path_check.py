"""Compare the fast path with the plain one, in the loss of each token and in the gradients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from lit_mm.batches.batch import Batch, Collator
from lit_mm.batches.probes import probe
from lit_mm.families.family import WeightParts
from lit_mm.models.fast_path import PASSES_TO_RECORD, FastPath
from lit_mm.models.weight_types import local_part
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.runtime.patching import attribute_replaced
from lit_mm.samples import Size
from lit_mm.training.losses.sample_losses import SampleLosses

Precision = Callable[[], AbstractContextManager[Any]]
"""Gives the context that a forward pass runs in, such as autocast."""

LOSS = "the loss"
_VALUES_PER_WEIGHT = 4096
"""So many of each gradient are compared. A second copy of all might not fit on the device."""


def probe_batch(pipeline: Pipeline, sizes: Sequence[Size]) -> Batch:
    """A made-up sample for each size of image, in the template of the run's first entry."""
    first = next(entry for named in pipeline.entries.values() for entry in named.values())
    rows = [[probe(pipeline.chat_format, [size], 1, first.producer.setup.template)] for size in sizes]
    return Collator.of(pipeline.chat_format)(rows)


def path_gaps(
    model: Any, parts: WeightParts, batch: Batch, fast: FastPath, precision: Precision = nullcontext
) -> dict[str, float]:
    """For the loss and for each part's gradient: the norm of the paths' difference over that of the plain one's.

    Under `no_grad` it compares the loss alone, on the path that evaluation takes.
    """
    with ExitStack() as changes:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # The two paths would drop other values.
                changes.enter_context(attribute_replaced(module, "p", 0.0))
        plain = _results(model, parts, batch, precision, None)
        for _ in range(1 + PASSES_TO_RECORD * bool(fast.graphs_up_to)):  # With graphs, a replay is compared.
            ours = _results(model, parts, batch, precision, fast)
    return {name: _gap(ours.get(name), expected) for name, expected in plain.items()}


def _results(
    model: Any, parts: WeightParts, batch: Batch, precision: Precision, fast: FastPath | None
) -> dict[str, Tensor]:
    found: defaultdict[str, list[Tensor]] = defaultdict(list)
    if not torch.is_grad_enabled():
        with fast.evaluating() if fast else nullcontext(), precision():
            return {LOSS: SampleLosses(model).of_tokens(model, batch)}
    try:
        with fast.forward_pass() if fast else nullcontext(), precision():
            losses = SampleLosses(model).of_tokens(model, batch)
        with fast.backward_pass() if fast else nullcontext():
            losses.mean().backward()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                values = local_part(weight.grad).flatten()
                stride = len(values) // _VALUES_PER_WEIGHT | 1  # Odd, so that it does not keep to a few columns.
                found[f"the {parts.of(name)} part's gradient"].append(values[::stride])
        return {LOSS: losses.detach(), **{name: torch.cat(values) for name, values in found.items()}}
    finally:
        model.zero_grad()


def _gap(ours: Tensor | None, expected: Tensor) -> float:
    if ours is None or ours.shape != expected.shape:  # A weight has got no gradient.
        return 1.0
    return float(((ours - expected).norm() / expected.norm().clamp(min=1e-12)).nan_to_num(nan=torch.inf))

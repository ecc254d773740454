"""An optimizer step: its accumulated batches, and how much each of them weighs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lit_mm.batches.batch import Batch
from lit_mm.batches.producer import AnyBatch
from lit_mm.runtime.ranks import from_each_rank


@dataclass(frozen=True)
class Step:
    """One optimizer step, as `Pipeline.steps` yields it. It iterates over pairs of a batch and its weight.

    for batch, weight in step:
        (model(**batch.model_inputs()).loss * weight).backward()
    """

    number: int
    """The step's number, from 1, over the whole run."""
    ends_epoch: bool
    """True for the last step of an epoch."""
    batches: Sequence[Batch]
    """This rank's `accumulation` batches, on the CPU."""
    weights: Sequence[float]
    """What to multiply each batch's mean loss by, so that every supervised token of the step weighs alike, over all
    batches and ranks. Do not also divide by the accumulation."""

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        return zip(self.batches, self.weights, strict=True)


def loss_weights(batches: Sequence[AnyBatch]) -> list[float]:
    """Factors for the batches' mean losses that give the whole step's mean, once the ranks' gradients are averaged.

    All ranks must call this together.
    """
    counts = [batch.loss_terms() for batch in batches]
    totals = from_each_rank(sum(counts), by_host=False)
    return [count * len(totals) / max(sum(totals), 1) for count in counts]

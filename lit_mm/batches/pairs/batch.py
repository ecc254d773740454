"""A batch of preference pairs."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lit_mm.batches.batch import Batch
from lit_mm.batches.producer import AnyBatch
from lit_mm.results import Target


class RejectedBatch(Batch):
    """The rejected answers. It has no tiles of its own: those of `chosen` are made, sent and moved once for both."""

    chosen: Batch

    @property
    def images(self) -> Tensor | None:
        return self.chosen.images

    @property
    def processed(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        return self.chosen.processed

    def images_unmade(self) -> Tensor | None:
        return self.chosen.images_unmade()


class PairBatch(AnyBatch):
    """Two ordinary batches, `chosen` and `rejected`, with the same pairs in the same rows and order.

    A pair has the same prompt on both sides, and only the answers in which it differs have labels. Each side is
    padded to its own length. The tiles exist once, so the image inputs of the two sides are equal.
    """

    rejected: RejectedBatch
    """A `Batch` of the same prompts with the worse answers."""
    entries: list[str]
    """The names of the entries that the pairs come from."""
    targets: Sequence[Target]
    """One per pair, in evaluation. The chosen answer is the truth."""

    def __init__(self, rejected: RejectedBatch) -> None:
        self.rejected = rejected
        self.keys, self.weight = rejected.keys, rejected.weight
        self.skipped, self.truncated = rejected.skipped, rejected.truncated
        self.entries, self.targets, self.packed = self.chosen.entries, self.chosen.targets, self.chosen.packed

    @property
    def chosen(self) -> Batch:
        """The prompts with the better answers."""
        return self.rejected.chosen

"""Stored log-probabilities, found by all that the model is shown of a pair: its tokens and its pixels."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.errors import ConfigError
from lit_mm.models.holding import local_part
from lit_mm.training.evaluation.scoring import gathered

_BYTES_AT_ONCE = 1 << 22


@dataclass
class StoredLogProbs:
    values: dict[int, Sequence[float]] = field(default_factory=dict)
    """Of the chosen and the rejected answer, by the pair's fingerprint."""
    checksum: str | None = None
    """Of the weights that gave them."""
    steps: int = 0
    """The training steps whose pairs are all here."""

    def add(self, found: Iterable[tuple[int, Sequence[float]]]) -> None:
        """The first value of a pair stays. Another batch's padding would round it differently."""
        for fingerprint, values in found:
            self.values.setdefault(fingerprint, values)

    def lacking(self, batch: PairBatch, prints: Sequence[int]) -> list[str]:
        """The keys of the batch's pairs that are not stored."""
        keys = (key for row in batch.keys for key in row)
        return [key for key, fingerprint in zip(keys, prints, strict=True) if fingerprint not in self.values]

    def of(self, batch: PairBatch) -> Tensor:
        """(pairs, 2)."""
        prints = fingerprints(batch)
        if lacking := self.lacking(batch, prints):
            raise ConfigError(
                f"{lacking[0]}: no reference log-probabilities were stored for this pair as it is shown now. Its text "
                "or its pixels have changed since the run began. Restore them, or start a new run."
            )
        return torch.tensor([self.values[fingerprint] for fingerprint in prints], dtype=torch.float32)

    def state(self) -> dict[str, Any]:
        if not self.values:
            return {}
        return {
            "fingerprints": torch.tensor(list(self.values), dtype=torch.int64),
            "log_probs": torch.tensor(list(self.values.values()), dtype=torch.float32),
            "checksum": self.checksum,
            "steps": self.steps,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StoredLogProbs":
        if "fingerprints" not in state:
            return cls()
        values = dict(zip(state["fingerprints"].tolist(), state["log_probs"].tolist(), strict=True))
        return cls(values, state["checksum"], state["steps"])


def fingerprints(batch: PairBatch) -> list[int]:
    """A hash of each pair. It depends neither on padding nor on the other rows, and so not on the number of ranks."""
    sides = zip(_tokens(batch.chosen), _tokens(batch.rejected), _pixels(batch.chosen), strict=True)
    hashes = (hashlib.sha256(repr(pair).encode()).digest() for pair in sides)
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in hashes]


def _tokens(batch: Batch) -> Iterator[tuple[list[int], list[int]]]:
    """The ids and the labels of each sample."""
    for ids, labels, lengths in zip(batch.input_ids.tolist(), batch.labels.tolist(), batch.lengths, strict=True):
        for start, end in pairwise([0, *accumulate(lengths)]):
            yield ids[start:end], labels[start:end]


def _pixels(batch: Batch) -> Iterator[str]:
    """For each sample, a hash of its row's tiles. A text has none, though its row may hold a stand-in image."""
    tiles = [] if batch.images is None else batch.layout.unstack(batch.images.cpu(), batch.tilings)
    spans = pairwise([0, *accumulate(batch.num_image_chunks.tolist())])
    for (start, end), media_types in zip(spans, batch.media_type, strict=True):
        digest = hashlib.sha256()
        for tile in tiles[start:end]:
            digest.update(repr(tile.shape).encode() + tile.tobytes())
        yield from ("" if kind == "text" else digest.hexdigest() for kind in media_types)


def checksum_of(model: torch.nn.Module) -> str:
    """Tells whether the weights are still those of the start. It is made of sums of bytes, which shards can add up.

    An adapter's random factor is left out: it changes nothing while the other is 0.
    All ranks must call this together.
    """
    weights = [weight for name, weight in model.named_parameters() if "lora_A" not in name]
    own = [_byte_sum(local_part(weight.detach())) for weight in weights]
    by_weight = zip(*gathered([own]), strict=True)
    sums = [
        sum(of_ranks) if isinstance(weight, DTensor) else of_ranks[0]
        for weight, of_ranks in zip(weights, by_weight, strict=True)
    ]
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def _byte_sum(weight: Tensor) -> int:
    return sum(int(part.sum()) for part in weight.flatten().view(torch.uint8).split(_BYTES_AT_ONCE))

"""A batch of episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_mm.batches.producer import AnyBatch
from lit_mm.results import Skipped


@dataclass(frozen=True)
class Episode:
    """One row of a batch. Its images, labels and keys are those of the support, then those of the query."""

    key: str
    categories: list[str]
    images: NDArray[np.uint8]
    """(images, S, S, C)."""
    labels: list[int]
    keys: list[str]
    support_size: int
    skipped: Sequence[Skipped] = ()


class EpisodeBatch(AnyBatch):
    """B episodes of N ways, K shots and Q queries in all. `keys` has each episode's support keys, then its query's."""

    support: Tensor
    """float32 (B, N × K, C, S, S), from 0 to 1. The K images of way 0 come first, then those of way 1."""
    support_labels: Tensor
    """int64 (B, N × K), from 0 to N - 1."""
    query: Tensor
    """float32 (B, Q, C, S, S). Drawn queries are shuffled."""
    query_labels: Tensor
    """int64 (B, Q): the number of each query image's way."""
    support_keys: list[list[str]]
    """The sample that each support image is from, as `entry/key`."""
    query_keys: list[list[str]]
    """The sample that each image is from, as `entry/key`."""
    categories: list[list[str]]
    """The name of each way, as `cat` or `cat (turned 90°, mirrored)`."""
    episodes: list[str]
    """Each episode's key."""

    def __init__(self, rows: Sequence[Sequence[Episode]], skipped: Sequence[Skipped] = ()) -> None:
        episodes = [episode for row in rows for episode in row]
        images = torch.from_numpy(np.stack([episode.images for episode in episodes])).permute(0, 1, 4, 2, 3)
        labels, size = torch.tensor([episode.labels for episode in episodes]), episodes[0].support_size
        self.support, self.query = (part.contiguous() / 255 for part in (images[:, :size], images[:, size:]))
        self.support_labels, self.query_labels = labels[:, :size].contiguous(), labels[:, size:].contiguous()
        self.keys = [episode.keys for episode in episodes]
        self.support_keys, self.query_keys = [keys[:size] for keys in self.keys], [keys[size:] for keys in self.keys]
        self.categories = [episode.categories for episode in episodes]
        self.episodes = [episode.key for episode in episodes if episode.key]
        self.weight = int(bool(self.episodes))
        self.skipped = [*skipped, *(item for episode in episodes for item in episode.skipped)]

    def loss_terms(self) -> int:
        return sum(map(len, self.query_keys))

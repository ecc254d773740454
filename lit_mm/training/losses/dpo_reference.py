"""DPO's reference: the model with the weights that its run started from. No second copy of it is held."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import WeightParts
from lit_mm.models.adapters import adapted_layers
from lit_mm.models.towers import evaluating
from lit_mm.models.tuning import Tuning
from lit_mm.models.weight_types import local_part
from lit_mm.runtime.console import show
from lit_mm.runtime.patching import forward_replaced
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.training.losses.dpo import log_probs, pair_entries
from lit_mm.training.read_ahead import ComingPairs
from lit_mm.training.speed.cached_features import CachedFeatures

_KEY, _VERSION = "lit_mm_reference", 1
_STAGES = {"fit": ("train", "val", "test"), "validate": ("val",), "test": ("test",), "predict": ()}
"""Those that a Trainer's call needs. A test follows a fit, when the starting weights are gone."""
_BYTES_AT_ONCE = 1 << 22


class Reference:
    """Where only adapters train, it is the model with them off. Otherwise its log-probabilities are stored first."""

    def __init__(self, model: Any, parts: WeightParts, tuning: Tuning, features: CachedFeatures) -> None:
        self._model, self._parts, self._features, self._asked = model, parts, features, tuning.dpo_reference
        self.kind = self._asked
        """`adapters_off` or `stored`."""
        if self._asked == "auto":
            self.kind = "adapters_off" if tuning.lora_rank and not self._trained_beside_adapters() else "stored"
        if self.kind == "adapters_off":
            self._check_only_adapters_train()
        self._stored = StoredLogProbs()
        self._prepared: set[str] = set()
        """The stages whose pairs this Trainer's call has stored."""
        self._has_begun = False
        """Whether DPO has trained the weights, or is about to."""

    def _trained_beside_adapters(self) -> list[str]:
        return [name for name, weight in self._model.named_parameters() if weight.requires_grad and "lora_" not in name]

    def _check_only_adapters_train(self) -> None:
        if not (others := self._trained_beside_adapters()):
            return
        part, fix = self._parts.of(others[0]), "model.dpo_reference=stored"
        if part != "language":
            fix = f"model.freeze=[vision,projector], or {fix}"
        elif getattr(self._model, "has_new_tokens", False):
            fix += ", as the embeddings of added tokens must train"
        raise ConfigError(
            f"{others[0]} trains, so the model with its adapters off would not stay the one that DPO started from. "
            f"Set {fix}."
        )

    def log_probs(self, batch: PairBatch) -> Tensor:
        """(pairs, 2): of the chosen and of the rejected answer."""
        if self.kind == "adapters_off":
            if torch.is_grad_enabled():  # A callback may have thawed a weight since the run began.
                self._check_only_adapters_train()
            with _adapters_off(self._model):
                return self._computed(batch)
        device = batch.chosen.input_ids.device
        return self._stored.of(batch).to(device) if batch.weight else torch.zeros(1, 2, device=device)

    def _computed(self, batch: PairBatch) -> Tensor:
        with torch.no_grad(), evaluating([self._model]):
            found = log_probs(self._model, self._parts, batch)
        return torch.stack([found.chosen, found.rejected], dim=1)

    def forget_stages(self) -> None:
        """Each call of a Trainer may bring other data, or a longer run."""
        self._prepared.clear()

    def prepare(self, trainer: Trainer) -> None:
        """Store what the Trainer's call will need. All ranks call it, before the weights train or are loaded."""
        if "train" in _stages_with_pairs(trainer) and not self._has_begun:
            self._keep_earlier_learning()
            self._has_begun = True
        if self.kind != "stored":
            return
        coming = ComingPairs(trainer)
        for stage in _stages_with_pairs(trainer):
            if stage in self._prepared:
                continue
            if stage != "train":
                self._store(trainer, stage, coming.evaluation_batches(stage))
            elif (steps := coming.steps()) > self._stored.steps or coming.pipeline.options.allow_changed_data:
                self._store(trainer, stage, coming.training_batches(steps))
                self._stored.steps = steps
            self._prepared.add(stage)

    def _keep_earlier_learning(self) -> None:
        """An earlier `fit` may have trained the adapters. What they have learnt is then part of the reference."""
        factors = [weight for name, weight in self._model.named_parameters() if "lora_B" in name]
        if self.kind != "adapters_off" or not any(from_each_rank(any(local_part(one).any() for one in factors))):
            return
        if self._asked == "adapters_off":
            raise ConfigError(
                "the adapters have trained already, so the model without them is not the one that DPO starts from. "
                "Set model.dpo_reference=stored."
            )
        self.kind = "stored"

    def _store(self, trainer: Trainer, stage: str, batches: Iterator[PairBatch]) -> None:
        device, began = trainer.strategy.root_device, False
        for batch in (batch.to(device) for batch in batches):
            prints = fingerprints(batch)
            # All ranks run the model together, which FSDP needs.
            if not (lacking := list(chain(*from_each_rank(self._stored.lacking(batch, prints)[:1])))):
                continue
            if not began:
                self._begin(trainer, f"{stage}.{lacking[0]}")
                began = True
            with trainer.precision_plugin.forward_context(), self._features.used_for(batch, stage == "train"):
                values = self._computed(batch).tolist()
            self._stored.add(chain(*from_each_rank(list(zip(prints, values, strict=False)))))
        if isinstance(self._model, FSDPModule):
            self._model.reshard()

    def _begin(self, trainer: Trainer, lacking: str) -> None:
        checksum = checksum_of(self._model.to(trainer.strategy.root_device))
        if self._stored.checksum not in (None, checksum):
            raise ConfigError(
                f"{lacking}: the run has not stored this pair's reference log-probabilities, and the weights that it "
                "started from are not at hand. Keep its data, its length and its model.dtype, or give the checkpoint "
                "as init_from, which makes it the reference."
            )
        self._stored.checksum = checksum
        if trainer.is_global_zero:
            show(f"Storing DPO's reference log-probabilities of the {lacking.partition('.')[0]} pairs.")

    def save(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"version": _VERSION, "kind": self.kind, **self._stored.state()}

    def load(self, checkpoint: Mapping[str, Any], trainer: Trainer | None) -> None:
        if (state := checkpoint.get(_KEY)) is None:
            if trainer is not None:
                self._meet_run_without_pairs(trainer)
            return
        if state["version"] != _VERSION:
            raise ConfigError(f"the checkpoint's reference has version {state['version']}. Upgrade lit_mm.")
        if self._asked not in ("auto", state["kind"]):
            raise ConfigError(
                f"model.dpo_reference is {self._asked} in this run, and was {state['kind']} for the checkpoint. "
                "Remove this setting."
            )
        self.kind, self._stored = state["kind"], StoredLogProbs.from_state(state)
        self._has_begun = True
        self.forget_stages()

    def _meet_run_without_pairs(self, trainer: Trainer) -> None:
        """Its checkpoint holds no reference, so that is the model as it is built, and not the checkpoint's weights."""
        if "train" in _stages_with_pairs(trainer):
            raise ConfigError(
                "`ckpt` resumes a run that had no pairs, so DPO's reference would lack all that it has learnt. "
                "Give the checkpoint as init_from."
            )
        if trainer.is_global_zero and _stages_with_pairs(trainer):
            warn(
                "the checkpoint's run had no pairs, so rewards and losses compare it with its base model. "
                "The log_prob scores need no reference."
            )


def _stages_with_pairs(trainer: Trainer) -> list[str]:
    pipeline = trainer.datamodule.pipeline  # type: ignore[attr-defined]
    stages = _STAGES[str(trainer.state.fn and trainer.state.fn.value)]
    return [stage for stage in stages if pair_entries(pipeline, stage)]


@contextmanager
def _adapters_off(model: torch.nn.Module) -> Iterator[None]:
    """peft's own switch also changes which weights ask for gradients, under the feet of DDP and FSDP."""
    with ExitStack() as changes:
        for layer in adapted_layers(model).values():
            changes.enter_context(forward_replaced(layer, layer.base_layer))
        yield


@dataclass
class StoredLogProbs:
    """The reference's log-probabilities, found by all that the model is shown of a pair: its tokens and its pixels."""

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
    by_weight = zip(*from_each_rank(own), strict=True)
    sums = [
        sum(of_ranks) if isinstance(weight, DTensor) else of_ranks[0]
        for weight, of_ranks in zip(weights, by_weight, strict=True)
    ]
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def _byte_sum(weight: Tensor) -> int:
    return sum(int(part.sum()) for part in weight.flatten().view(torch.uint8).split(_BYTES_AT_ONCE))

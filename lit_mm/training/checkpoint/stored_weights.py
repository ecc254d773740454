"""A checkpoint's tensors, and how they get into a model that was built from its base."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_mm.errors import ConfigError, warn
from lit_mm.models.adapters import adapted_layers, attach_adapter
from lit_mm.models.detector import class_weights, in_classes
from lit_mm.models.weight_types import copy_into, local_part, own_rows, type_of_new_values
from lit_mm.training.checkpoint.record import Checkpoint

_ADAPTER = re.compile(r"(.*)\.lora_[AB]\.default\.weight")
_IN_A_RUN = "To keep all of it, set model.dtype=float32 and trainer.precision=32-true, or use the checkpoint as `ckpt`."
_TOLERATED = 0.05
"""The share of what was learnt that rounding may lose without a warning."""
_ROWS = 16
"""The rows of each weight on which that is measured. All of them would take several float32 copies of it."""


def plain_name(key: str) -> str:
    """The weight's name in a model without adapters."""
    return key.replace(".base_layer.", ".")


def tensors_of(model: Any) -> dict[str, Tensor]:
    """The weights and stored buffers by plain name, without adapters. A tied weight stands under each of its names."""
    tensors = model.state_dict(keep_vars=True)
    return {plain_name(key): tensor for key, tensor in tensors.items() if not _ADAPTER.fullmatch(key)}


def vocabulary_weights(model: Any) -> set[str]:
    """The names of the weights that have a row for each token."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    own = {id(weight) for layer in layers for weight in layer.parameters()}
    return {name for name, tensor in tensors_of(model).items() if id(tensor) in own}


def is_same(held: Tensor, stored: Tensor) -> bool:
    """False too for a sharded weight, of which each rank sees only a part."""
    if isinstance(held, DTensor):
        return False
    return torch.equal(held.detach().to("cpu", stored.dtype), stored)


class StoredWeights:
    """What a checkpoint holds, by plain name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tensors = checkpoint, checkpoint.tensors()
        self._keys: dict[str, str] = {}
        self.adapted: set[str] = set()
        """The layers that have an adapter."""
        for key in self._tensors:
            if adapter := _ADAPTER.fullmatch(key.removeprefix("model.")):
                self.adapted.add(adapter[1])
            else:
                self._keys[plain_name(key.removeprefix("model."))] = key
        self.names = set(self._keys)

    def tensor(self, name: str) -> Tensor:
        return self._tensors[self._keys[name]]

    def adapter(self, layer: str) -> tuple[Tensor, Tensor]:
        """The two factors: (rank, inputs) and (outputs, rank)."""
        keys = [f"model.{layer}.lora_{factor}.default.weight" for factor in "AB"]
        if lacking := [key for key in keys if key not in self._tensors]:
            raise _incomplete(lacking)
        return self._tensors[keys[0]], self._tensors[keys[1]]

    @property
    def rank(self) -> int:
        return self._checkpoint.model["lora_rank"] or 0

    @property
    def alpha(self) -> int:
        return self._checkpoint.model["lora_alpha"] or 2 * self.rank

    def learnt_more_exactly_than(self, dtype: torch.dtype) -> bool:
        """Whether the base's files have this type, and the run computed in another."""
        name, bases = str(dtype).removeprefix("torch."), self._checkpoint.base.values()
        return self._checkpoint.model["dtype"] != name and {base.dtype for base in bases} == {name}

    def check_fits(self, model: Any) -> None:
        """Each of the model's tensors is either here or was left to the base, and each one here has a place."""
        needed = set(tensors_of(model))
        from_base = needed if self._checkpoint.is_folder else set(self._checkpoint.from_base)
        if lacking := needed - self.names - from_base:
            raise _incomplete(sorted(lacking))
        for layer in self._checkpoint.adapted:
            self.adapter(layer)
        if strays := sorted({*self.names, *(f"{layer}.weight" for layer in self.adapted)} - needed):
            raise ConfigError(
                f"the checkpoint holds {len(strays)} tensors that this model has no place for, such as {strays[0]}. "
                "Use the model and the version of transformers that it was trained with."
            )

    def check_same_adapters(self, model: Any) -> None:
        if others := sorted(self.adapted ^ set(adapted_layers(model))):
            raise ConfigError(
                f"only one of the checkpoint and this model has an adapter on {others[0]}. "
                "Start a new run from its weights with `init_from`."
            )

    def in_vocabulary(self, name: str, fresh: Tensor, added_tokens: Mapping[str, int]) -> Tensor:
        """The stored rows at the ids that their tokens have now. A token that is new keeps its `fresh` row."""
        stored, before = self.tensor(name), self._checkpoint.added_tokens
        if before is None or before == added_tokens:
            return stored
        fresh = _whole(fresh)
        rows, shared = fresh.clone(), min(len(fresh), len(stored))
        rows[:shared] = stored[:shared]
        for token, row in added_tokens.items():
            if token in before:
                rows[row] = stored[before[token]]
            elif row in before.values():
                rows[row] = fresh[row]
        return rows


def load_weights(
    model: Any, checkpoint: Checkpoint, tokenizer: Any = None, *, merge: bool = True, fix: str | None = _IN_A_RUN
) -> bool:
    """Put the checkpoint's weights into a model of its base, in place and one at a time. Its adapters are merged in.

    The model may be sharded, or have adapters of its own. `model.new_weights` gains the names of what
    changed. With a `tokenizer`, the model may have other added tokens than the checkpoint, and a
    detector may have other classes.
    Without `merge`, an adapter stays beside a layer of 16 bits. It returns whether rounding has lost more than a
    twentieth of what was learnt. `fix` ends the warning of that, and None leaves the warning out.
    """
    stored, changed, done, rounding = StoredWeights(checkpoint), set(), set(), _RoundingLoss()
    stored.check_fits(model)
    by_token = vocabulary_weights(model) if tokenizer is not None else set()
    by_class = class_weights(model) if checkpoint.classes else set()
    for name, held in tensors_of(model).items():
        layer = name.removesuffix(".weight")
        if id(held) in done or not (name in stored.names or layer in stored.adapted):
            continue
        done.add(id(held))
        if name not in stored.names:
            value = _whole(held)
        elif name in by_token:
            value = stored.in_vocabulary(name, held, tokenizer.get_added_vocab())
        elif name in by_class:
            value = in_classes(stored.tensor(name), checkpoint.classes, held, model)
        else:
            value = stored.tensor(name)
        dtype, rows = type_of_new_values(held), own_rows(held)
        if name in stored.names and value.ndim and stored.learnt_more_exactly_than(dtype):
            rounding.add("weights", local_part(held), value[rows], dtype)
        if layer in stored.adapted:
            (down, up), scale = stored.adapter(layer), stored.alpha / stored.rank
            if merge or dtype == torch.float32:
                value = _merged(value, down, up, scale, dtype, rounding)
            else:
                attach_adapter(model.get_submodule(layer), down, up.float() * scale)
        if not is_same(held, value):
            _put(name, held, value)
            changed.add(name)
    model.new_weights = {*getattr(model, "new_weights", ()), *changed}
    return rounding.report(fix)


def _merged(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, dtype: torch.dtype, rounding: "_RoundingLoss"
) -> Tensor:
    merged = weight.float() + (up.float() @ down.float()) * scale
    rounding.add("adapters", weight, merged, dtype)
    return merged


def _incomplete(lacking: list[str]) -> ConfigError:
    return ConfigError(
        f"the checkpoint lacks {len(lacking)} tensors that its base does not supply, such as {lacking[0]}. "
        "Use an undamaged copy, with the model and the version of transformers that it was trained with."
    )


def _whole(held: Tensor) -> Tensor:
    """In float32 on the CPU."""
    return (held.full_tensor() if isinstance(held, DTensor) else held).detach().to("cpu", torch.float32)


def _put(name: str, held: Tensor, value: Tensor) -> None:
    if value.shape != held.shape:
        raise ConfigError(
            f"the checkpoint's {name} has the shape {list(value.shape)}, and this model's has {list(held.shape)}. "
            "Keep the model's settings, the template and the codec that it was trained with."
        )
    copy_into(held, value)


class _RoundingLoss:
    """How much of what a run has learnt is lost in weights of 16 bits.

    That is the norm of the rounding error as a share of the norm of the change, for each kind of change.
    """

    def __init__(self) -> None:
        self._errors: defaultdict[str, float] = defaultdict(float)
        self._changes: defaultdict[str, float] = defaultdict(float)
        self._dtype = ""

    def add(self, kind: str, before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
        """A weight goes from `before` to `after`, and is then held in `dtype`."""
        if dtype == torch.float32 or before.shape != after.shape:
            return
        before, after = (value.detach()[:_ROWS].to("cpu", torch.float32) for value in (before, after))
        self._errors[kind] += (after.to(dtype).float() - after).square().sum().item()
        self._changes[kind] += (after - before).square().sum().item()
        self._dtype = str(dtype).removeprefix("torch.")

    def report(self, fix: str | None) -> bool:
        shares = {kind: (self._errors[kind] / change) ** 0.5 for kind, change in self._changes.items() if change}
        lost = [f"{share:.0%} of what its {kind} have learnt" for kind, share in shares.items() if share > _TOLERATED]
        if lost and fix:
            warn(f"in {self._dtype}, the checkpoint loses about {' and '.join(lost)} to rounding. {fix}")
        return bool(lost)

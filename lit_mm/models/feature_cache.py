"""A frozen vision tower's features are kept on disk, so that a tile goes through it once."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import version

import torch
from torch import Tensor

from lit_mm.errors import ConfigError
from lit_mm.families.family import WeightParts
from lit_mm.models.feature_store import FeatureStore
from lit_mm.models.towers import TURN_OFF, Arguments, tower_of
from lit_mm.runtime.patching import forward_replaced
from lit_mm.runtime.torch_private import count_of_changes

_DROP_RATE = re.compile(r"dropout|drop_(prob|rate|path)")
_NOT_THE_ARCHITECTURE = ("_", "architectures", "dtype")
"""How the names start of those settings in a config that tell how a tower was loaded, and from where."""


class FeatureCache:
    """Within `with cache.in_use():` the model's tower runs only on what it has not seen. Outside, nothing is changed.

    Each tile goes through the tower alone, so its features do not depend on the batch in which it first came.
    """

    def __init__(self, model: torch.nn.Module, parts: WeightParts, gigabytes: float) -> None:
        self._tower = tower_of(model, parts)
        self.store = FeatureStore(round(gigabytes * 1e9))
        self._hashed: list[tuple[int, int]] = []
        """The address and the count of in-place changes of each weight, when `_weights_hash` was taken."""
        self._weights_hash = ""

    def in_use(self) -> AbstractContextManager[None]:
        return forward_replaced(self._tower.module, self._forward)

    def check_training(self) -> None:
        """Refuse a tower whose features would change in training. To evaluate, any tower will do."""
        self._check_frozen()
        self._check_repeatable()

    def forget_weights(self) -> None:
        """They are hashed again at the next call. torch does not count a change through `.data`."""
        self._hashed = []

    def _forward(self, *positional: object, **named: object) -> object:
        tower = self._tower
        arguments = tower.arguments(positional, named)
        if not (pieces := list(tower.pieces(arguments))):
            return tower.forward(*positional, **named)
        if torch.is_grad_enabled():  # A callback may have thawed it since the run began.
            self._check_frozen()
        if tower.module.training:
            self._check_repeatable()
        tower_hash = self._tower_hash()
        features = [self.store.get(_key(tower_hash, piece), partial(tower.features, piece)) for piece in pieces]
        return tower.output(arguments, features)

    def _tensors(self, buffers: bool = False) -> dict[str, Tensor]:
        return {
            f"{place}.{name}": tensor
            for place, module in self._tower.frozen_part()
            for name, tensor in (module.named_buffers if buffers else module.named_parameters)(recurse=False)
        }

    def _tower_hash(self) -> str:
        weights = self._tensors()
        now = [(weight.data_ptr(), count_of_changes(weight)) for weight in weights.values()]
        if now != self._hashed:
            config = self._tower.module.config.to_dict()
            described = {name: value for name, value in config.items() if not name.startswith(_NOT_THE_ARCHITECTURE)}
            described["code"] = type(self._tower.module).__qualname__, version("transformers")
            self._hashed, self._weights_hash = now, _digest(described | weights | self._tensors(buffers=True))
        return self._weights_hash

    def _check_frozen(self) -> None:
        if any(weight.requires_grad for weight in self._tensors().values()):
            raise ConfigError(
                "a tower that trains has no features to cache. Set model.freeze=[vision], or model.feature_cache_gb=0."
            )

    def _check_repeatable(self) -> None:
        for place, module in self._tower.frozen_part():
            if cause := _why_it_varies(module):
                raise ConfigError(
                    f"the vision tower's {place} has {cause}, so its features differ between visits. {TURN_OFF}"
                )


def _why_it_varies(module: torch.nn.Module) -> str | None:
    """A frozen tower is still in training mode during a training step."""
    if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.BatchNorm3d | torch.nn.SyncBatchNorm):
        return "batch statistics"
    drops = "Drop" in type(module).__name__
    for name, value in vars(module).items():
        if isinstance(value, float) and value > 0 and (_DROP_RATE.search(name) or (drops and name in ("p", "prob"))):
            return f"a dropout of {value:g}"
    return None


def _key(tower_hash: str, piece: Arguments) -> str:
    device = next(value for value in piece.values() if isinstance(value, Tensor)).device.type
    computed_in = str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    return _digest({"tower": tower_hash, "device": device, "autocast": computed_in, "inputs": _digest(piece)})


def _digest(values: Mapping[str, object]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(values.items(), key=lambda item: item[0]):
        if isinstance(value, Tensor):
            digest.update(json.dumps([name, str(value.dtype), value.shape]).encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(json.dumps([name, value], sort_keys=True, default=str).encode())
    return digest.hexdigest()

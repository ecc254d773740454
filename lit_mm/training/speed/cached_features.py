"""Which batches of a run go through the feature cache."""

from contextlib import AbstractContextManager, nullcontext

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import WeightParts
from lit_mm.models.feature_cache import FeatureCache
from lit_mm.models.towers import TURN_OFF
from lit_mm.runtime.console import show
from lit_mm.runtime.seeding import generator
from lit_mm.vision.augmentation import Augmentation
from lit_mm.vision.geometry import View

_DRAWS = 64


class CachedFeatures:
    """With a limit of 0 it does nothing."""

    def __init__(self, model: torch.nn.Module, parts: WeightParts, gigabytes: float) -> None:
        self.cache = FeatureCache(model, parts, gigabytes) if gigabytes else None
        self._augmented: list[str] = []

    def start(self, stage: str, trainer: Trainer) -> None:
        if self.cache is None:
            return
        if isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy):
            raise ConfigError(f"under FSDP all ranks must run the tower together, so none can skip it. {TURN_OFF}")
        self.cache.forget_weights()
        self.cache.store.read = self.cache.store.made = 0
        entries = trainer.datamodule.pipeline.entries["train"] if stage == "fit" else {}  # type: ignore[attr-defined]
        self._augmented = [
            name for name, entry in entries.items() if _seldom_repeats(entry.producer.setup.augmentation)
        ]
        if self._augmented and trainer.is_global_zero:
            warn(
                f"training batches with samples of {', '.join(self._augmented)} do not use the feature cache, "
                "as augmentation changes their pixels. Set augment=false there to cache them."
            )

    def used_for(self, batch: Batch | PairBatch, training: bool) -> AbstractContextManager[None]:
        if self.cache is None or (training and any(name in self._augmented for name in batch.entries)):
            return nullcontext()
        return self.cache.in_use()

    def report(self, trainer: Trainer) -> None:
        if self.cache is not None and trainer.is_global_zero:
            store = self.cache.store
            show(f"Vision features: {store.read:,} read from the cache, {store.made:,} made by the tower.")


def _seldom_repeats(augmentation: Augmentation) -> bool:
    """Whether it gives an image more looks than the two of a flip. Their features would only fill the cache."""
    start = View.of((640, 480), (512, 512))
    views = (augmentation.move(start, generator(draw)) for draw in range(_DRAWS))
    moves = len({(view.matrix.tobytes(), view.size) for view in views}) > 2
    return bool(moves or augmentation.photometric or augmentation.paste)

"""A PyTorch Lightning DataModule for vision-language training.

The names in `__all__` are the public API. They load on first use, so that `lit-mm dump` starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_mm.batches.batch import Batch
    from lit_mm.batches.boxes import BoxBatch
    from lit_mm.batches.captions import CaptionBatch
    from lit_mm.batches.episodes.batch import EpisodeBatch
    from lit_mm.batches.layout import LayoutBatch
    from lit_mm.batches.pairs.batch import PairBatch
    from lit_mm.datamodule import MultimodalDataModule
    from lit_mm.errors import LitMMError
    from lit_mm.families.family import Family
    from lit_mm.families.registry import register_family
    from lit_mm.families.spec import ModelSpec
    from lit_mm.fewshot.config import FewShot
    from lit_mm.metrics.episodes import EpisodeAccuracy
    from lit_mm.pipeline.entry import Entry
    from lit_mm.pipeline.pipeline import Pipeline
    from lit_mm.tools.chat import ChatSession
    from lit_mm.training.losses.token_weighting import TokenWeightedLoss
    from lit_mm.training.transformers_trainer import PipelineTrainer

_HOMES = {
    "Batch": "batches.batch",
    "BoxBatch": "batches.boxes",
    "CaptionBatch": "batches.captions",
    "ChatSession": "tools.chat",
    "Entry": "pipeline.entry",
    "EpisodeAccuracy": "metrics.episodes",
    "EpisodeBatch": "batches.episodes.batch",
    "Family": "families.family",
    "FewShot": "fewshot.config",
    "LayoutBatch": "batches.layout",
    "LitMMError": "errors",
    "ModelSpec": "families.spec",
    "MultimodalDataModule": "datamodule",
    "PairBatch": "batches.pairs.batch",
    "Pipeline": "pipeline.pipeline",
    "PipelineTrainer": "training.transformers_trainer",
    "TokenWeightedLoss": "training.losses.token_weighting",
    "register_family": "families.registry",
}
__all__ = [
    "Batch",
    "BoxBatch",
    "CaptionBatch",
    "ChatSession",
    "Entry",
    "EpisodeAccuracy",
    "EpisodeBatch",
    "Family",
    "FewShot",
    "LayoutBatch",
    "LitMMError",
    "ModelSpec",
    "MultimodalDataModule",
    "PairBatch",
    "Pipeline",
    "PipelineTrainer",
    "TokenWeightedLoss",
    "register_family",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that any misspelt name exists.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lit_mm' has no attribute {name!r}")
        return getattr(import_module(f"lit_mm.{_HOMES[name]}"), name)

"""A PyTorch Lightning DataModule for vision-language training.

The names in `__all__` are the public API. They load on first use, so that `lit-mm dump` starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_mm.batches.batch import Batch as Batch
    from lit_mm.batches.boxes import BoxBatch as BoxBatch
    from lit_mm.batches.captions import CaptionBatch as CaptionBatch
    from lit_mm.batches.episodes.batch import EpisodeBatch as EpisodeBatch
    from lit_mm.batches.layout import LayoutBatch as LayoutBatch
    from lit_mm.batches.pairs.batch import PairBatch as PairBatch
    from lit_mm.datamodule import MultimodalDataModule as MultimodalDataModule
    from lit_mm.errors import LitMMError as LitMMError
    from lit_mm.families.family import Family as Family
    from lit_mm.families.registry import register_family as register_family
    from lit_mm.families.spec import ModelSpec as ModelSpec
    from lit_mm.fewshot.config import FewShot as FewShot
    from lit_mm.metrics.episodes import EpisodeAccuracy as EpisodeAccuracy
    from lit_mm.pipeline.entry import Entry as Entry
    from lit_mm.pipeline.pipeline import Pipeline as Pipeline
    from lit_mm.tools.chat import ChatSession as ChatSession
    from lit_mm.training.grpo.inputs import grpo_inputs as grpo_inputs
    from lit_mm.training.losses.token_weighting import TokenWeightedLoss as TokenWeightedLoss
    from lit_mm.training.transformers_trainer import PipelineTrainer as PipelineTrainer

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
    "grpo_inputs": "training.grpo.inputs",
    "register_family": "families.registry",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # A type checker would take it to mean that any misspelt name exists.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lit_mm' has no attribute {name!r}")
        return getattr(import_module(f"lit_mm.{_HOMES[name]}"), name)

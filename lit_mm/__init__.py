"""A PyTorch Lightning DataModule for vision-language training.

The names in `__all__` are the public API. They load on first use, so that `lit-mm dump` starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_mm.batching import Batch
    from lit_mm.datamodule import MultimodalDataModule
    from lit_mm.errors import LitMMError
    from lit_mm.families.spec import ModelSpec
    from lit_mm.layout.batch import LayoutBatch
    from lit_mm.models.session import ChatSession
    from lit_mm.models.token_loss import TokenWeightedLoss

_HOMES = {
    "Batch": "batching",
    "ChatSession": "models.session",
    "LayoutBatch": "layout.batch",
    "LitMMError": "errors",
    "ModelSpec": "families.spec",
    "MultimodalDataModule": "datamodule",
    "TokenWeightedLoss": "models.token_loss",
}
__all__ = [
    "Batch",
    "ChatSession",
    "LayoutBatch",
    "LitMMError",
    "ModelSpec",
    "MultimodalDataModule",
    "TokenWeightedLoss",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_mm' has no attribute {name!r}")
    return getattr(import_module(f"lit_mm.{_HOMES[name]}"), name)

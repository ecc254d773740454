"""Checkpoints that are whole or absent, and that never choose what code runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_mm.errors import ConfigError
from lit_mm.pipeline.pipeline import family_in
from lit_mm.runtime import components
from lit_mm.runtime.cache import remove_drafts, replacing

VERSION = 2


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Nothing is unpickled, and the weights are mapped and not read."""
    if not Path(path).is_file():
        raise ConfigError(f"{path} is not a file. Give the path of a checkpoint, such as RUN/checkpoints/last.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises a different type for each kind of damage.
        raise ConfigError(f"{path} is not a readable checkpoint: {str(error).splitlines()[0][:200]}") from None
    stored = checkpoint.get("lit_mm") if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict):
        raise ConfigError(f"{path} was not written by `lit-mm train`.")
    if stored.get("version") not in range(1, VERSION + 1):
        raise ConfigError(f"{path} has the format version {stored.get('version')}, not {VERSION}. Upgrade lit_mm.")
    return checkpoint


def stored_family(checkpoint: Mapping[str, Any]) -> str | None:
    """The family that the weights were trained with, as the option `family` takes it."""
    return checkpoint["lit_mm"]["data"].get("family") or family_in(checkpoint["MultimodalDataModule"])


def check_named_class(stored: components.Spec, ours: components.Registry, trusted: bool, fix: str) -> None:
    """A checkpoint never chooses what code runs: a class outside the package needs the user's word, `fix`."""
    name = components.name_of(stored)
    if stored is not None and not trusted and not components.is_ours(name, ours):
        raise ConfigError(
            f"the checkpoint names the class {name!r}, which would be imported. If you trust it, pass {fix}."
        )


def save_draft(content: Any, draft: Path) -> None:
    """Given a path, torch reports a failed write as a RuntimeError, as it does a data worker that dies meanwhile."""
    try:
        with draft.open("wb") as file:
            torch.save(content, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # After a failed write, torch fails to end the archive.
            raise error.__context__ from None
        raise


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own write goes through /tmp, which may be another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        remove_drafts(Path(path))
        with replacing(Path(path)) as draft:
            save_draft(checkpoint, draft)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

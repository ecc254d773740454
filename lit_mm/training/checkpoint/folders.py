"""Write lit_mm.json, with which a model that TRL saved in transformers' format serves as a checkpoint."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_mm.models.loading import load_model
from lit_mm.pipeline.hyperparameters import storable
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.runtime.cache import write_text
from lit_mm.training.checkpoint.bases import with_absolute_names
from lit_mm.training.checkpoint.record import FOLDER_RECORD, FOLDER_VERSION
from lit_mm.training.checkpoint.stored_weights import is_same, tensors_of
from lit_mm.training.export.processor import budget_of, lesson_of


def _base_of(model: Any) -> str:
    """The name of an adapter's base. Empty if no files hold it, as when it was changed after it was loaded."""
    if not (hasattr(model, "get_base_model") and (name := model.config.name_or_path)):
        return ""
    stored = tensors_of(load_model("AutoModelForImageTextToText", name, mapped=True))
    for key, held in tensors_of(model.get_base_model()).items():
        is_frozen_matrix = held.ndim == 2 and held.is_floating_point() and not held.requires_grad
        is_comparable = is_frozen_matrix and key in stored and held.shape == stored[key].shape
        if is_comparable and not is_same(held[:2], stored[key][:2].to(held.dtype)):
            return ""
    return str(name)


def record_of(pipeline: Pipeline, model: Any) -> dict[str, Any]:
    """The folder has the processor. The codec and the image budget are named, as its family may choose others."""
    family = pipeline.chat_format.family
    data = storable(pipeline.arguments.given | {"processor": None, "model_config": None})
    data |= {"codec": data["codec"] or family.codec, "image_tokens": budget_of(family, (), data).tokens}
    start = {"kind": "pretrained", "name": _base_of(model), "dtype": str(model.dtype).removeprefix("torch.")}
    return {
        "model": with_absolute_names(start) if start["name"] else start,
        "data": data,
        "loader_state": {**pipeline.state_dict(), "stream": None},
        "trained_categories": pipeline.trained_categories(),
        "lessons": {name: asdict(lesson_of(entry)) for name, entry in pipeline.entries["train"].items()},
    }


def write_record(folder: Path, record: dict[str, Any], step: int) -> None:
    content = {"version": FOLDER_VERSION, "step": step, **record}
    write_text(folder / FOLDER_RECORD, json.dumps(content, indent=1, ensure_ascii=False) + "\n")

"""Write lit_mm.json, with which a model that TRL saved in transformers' format serves as a checkpoint."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_mm.pipeline.hyperparameters import storable
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.runtime.cache import write_text
from lit_mm.training.checkpoint.bases import with_absolute_names
from lit_mm.training.checkpoint.record import FOLDER_RECORD, FOLDER_VERSION
from lit_mm.training.export.processor import budget_of, lesson_of


def write_record(folder: Path, pipeline: Pipeline, model: Any, step: int) -> None:
    """The folder has the processor. The codec and the image budget are named, as its family may choose others."""
    family = pipeline.chat_format.family
    data = storable(pipeline.arguments.given | {"processor": None, "model_config": None})
    data |= {"codec": data["codec"] or family.codec, "image_tokens": budget_of(family, (), data).tokens}
    start = {"kind": "pretrained", "name": model.config.name_or_path, "dtype": str(model.dtype).removeprefix("torch.")}
    record = {
        "version": FOLDER_VERSION,
        "step": step,
        "model": with_absolute_names(start) if start["name"] else start,
        "data": data,
        "loader_state": {**pipeline.state_dict(), "stream": None},
        "trained_categories": pipeline.trained_categories(),
        "lessons": {name: asdict(lesson_of(entry)) for name, entry in pipeline.entries["train"].items()},
    }
    write_text(folder / FOLDER_RECORD, json.dumps(record, indent=1, ensure_ascii=False) + "\n")

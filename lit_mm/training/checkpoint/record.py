"""A checkpoint as a typed record: opened once, in today's version, and never choosing what code runs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lit_mm import migrations
from lit_mm.errors import ConfigError
from lit_mm.models.options import TuningOptions
from lit_mm.pipeline.options import Options
from lit_mm.runtime import components

VERSION = 3


@dataclass(frozen=True)
class BaseModel:
    """A pretrained model that a run's model is built from."""

    name: str
    """A hub name, or an absolute folder."""
    revision: str | None
    """The hub's commit. None for a folder."""
    sha256: dict[str, str]
    """Of each file of its config, weights, tokenizer, chat template and processor."""
    dtype: str
    """The type that most of its weights are stored in."""


@dataclass(frozen=True)
class Lesson:
    """How a run showed a train entry to the model. With it, an export needs no data."""

    task: str | None
    """None where the checkpoint does not tell the entry's task or template."""
    prompts: list[str]
    instruction: str
    """Follows each question, on a line of its own."""
    max_tiles: int | None
    template: str | None
    """The entry's own, where it has one."""
    framing: str | None
    """The preset that places the image, or `custom`."""
    has_boxes: bool
    has_videos: bool = False
    levels: list[float] | None = None
    """The values that became black and white in its images of more than 8 bits."""
    max_new_tokens: int = 0
    """Enough for its longest answer, or 0 where that is not known."""


@dataclass(frozen=True)
class Checkpoint:
    """All that a checkpoint says of its run. docs/stored-formats.md describes the file."""

    path: str
    step: int
    settings: Mapping[str, Any]
    """Those that it stores, as a config has them."""
    loader_state: Mapping[str, Any]
    trained_categories: list[str]
    lessons: Mapping[str, Lesson]
    """By train entry."""
    base: Mapping[str, BaseModel]
    """By the setting that names each model. Empty where the model has no named base."""
    from_base: list[str]
    """The weights that were left out, as the base supplies them."""
    adapted: list[str]
    """The layers that must have an adapter."""
    added_tokens: Mapping[str, int] | None
    """The id of each added token, if it is known."""
    classes: list[str]
    """Of a detector: the category of each of its outputs."""

    @staticmethod
    def open(path: str | Path) -> "Checkpoint":
        content = migrations.checkpoint(read_checkpoint(path))
        record, state = content["lit_mm"], content["MultimodalDataModule"]
        model = components.plain({**asdict(TuningOptions()), "freeze": [], **record["model"]})
        sections = {"model": model, "data": _data_settings(record["data"], state)}
        return Checkpoint(
            path=str(path),
            step=content["global_step"],
            settings={**record["run"], **sections, "optimizer": record["optimizer"], "schedule": record["schedule"]},
            loader_state=state,
            trained_categories=record["trained_categories"],
            lessons={name: Lesson(**values) for name, values in record["lessons"].items()},
            base={key: BaseModel(**values) for key, values in record["base"].items()},
            from_base=record["from_base"],
            adapted=record["adapted"],
            added_tokens=record["added_tokens"],
            classes=record["classes"],
        )

    @property
    def model(self) -> Mapping[str, Any]:
        return self.settings["model"]

    @property
    def data(self) -> Mapping[str, Any]:
        return self.settings["data"]

    def tensors(self) -> dict[str, Any]:
        """Map the weights. The record does not keep them, or a `last.ckpt` that was replaced would keep its room."""
        return read_checkpoint(self.path)["state_dict"]


def _data_settings(stored: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """With every option, each entry as a mapping, and the family that the weights were trained with."""
    data = {**asdict(Options()), "processor": None, "model_config": None, **stored}
    data["family"] = data["family"] or migrations.loader_state(state)["family"]
    del data["run_dir"]
    for stage in ("train", "val", "test", "predict"):
        entries = (data.get(stage) or {}).items()
        data[stage] = {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in entries}
    return data


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The file's content. Nothing is unpickled, and the weights are mapped and not read."""
    import torch

    if not Path(path).is_file():
        raise ConfigError(f"{path} is not a file. Give the path of a checkpoint, such as RUN/checkpoints/last.ckpt.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises a different type for each kind of damage.
        raise ConfigError(f"{path} is not a readable checkpoint: {str(error).splitlines()[0][:200]}") from None
    record = content.get("lit_mm") if isinstance(content, dict) else None
    if not isinstance(record, dict):
        raise ConfigError(f"{path} was not written by `lit-mm train`.")
    if record.get("version") not in range(1, VERSION + 1):
        raise ConfigError(f"{path} has the format version {record.get('version')}, not {VERSION}. Upgrade lit_mm.")
    return content


def check_named_class(stored: components.Spec, ours: components.Registry, trusted: bool, fix: str) -> None:
    """Refuse a class from outside the package that a checkpoint names, unless the user has given the word, `fix`."""
    for spec in stored if isinstance(stored, list) else [stored]:
        name = components.name_of(spec)
        if spec is not None and not trusted and not components.is_ours(name, ours):
            raise ConfigError(
                f"the checkpoint names the class {name!r}, which would be imported. If you trust it, pass {fix}."
            )

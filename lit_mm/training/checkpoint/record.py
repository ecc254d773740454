"""A checkpoint as a typed record: opened once, in today's version, and never choosing what code runs."""

import json
import re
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
FOLDER_RECORD, FOLDER_VERSION = "lit_mm.json", 1
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OTHER_ADAPTERS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_MERGE = "Save the model of merge_and_unload() in its place."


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
        if (Path(path) / FOLDER_RECORD).is_file():
            return _of_folder(Path(path))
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

    @property
    def is_folder(self) -> bool:
        """Whether TRL saved it. The folder is then the model's base, or holds an adapter for that."""
        return Path(self.path).is_dir()

    def tensors(self) -> dict[str, Any]:
        """Map the weights. The record does not keep them, or a `last.ckpt` that was replaced would keep its room."""
        if not self.is_folder:
            return read_checkpoint(self.path)["state_dict"]
        from safetensors.torch import load_file

        adapter = Path(self.path) / _ADAPTER_WEIGHTS
        return {
            re.sub(r"\.lora_[AB]", r"\g<0>.default", key.removeprefix("base_model.")): tensor
            for key, tensor in (load_file(adapter) if adapter.is_file() else {}).items()
        }


def _of_folder(folder: Path) -> Checkpoint:
    try:
        record = json.loads((folder / FOLDER_RECORD).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{folder / FOLDER_RECORD} is damaged: {error}") from None
    if record["version"] != FOLDER_VERSION:
        raise ConfigError(f"{folder} has the format version {record['version']}, not {FOLDER_VERSION}. Upgrade lit_mm.")
    model = components.plain({**asdict(TuningOptions()), "freeze": [], **record["model"], **_weights_in(folder)})
    if not model["name"]:
        raise ConfigError(f"{folder} holds an adapter for a model that was never saved as it then was. {_MERGE}")
    return Checkpoint(
        path=str(folder),
        step=record["step"],
        settings={"model": model, "data": _data_settings(record["data"], record["loader_state"])},
        loader_state=record["loader_state"],
        trained_categories=record["trained_categories"],
        lessons={name: Lesson(**values) for name, values in record["lessons"].items()},
        base={},
        from_base=[],
        adapted=[],
        added_tokens=None,
        classes=[],
    )


def _weights_in(folder: Path) -> dict[str, Any]:
    """The `model` settings that lead to them."""
    has_model = any(folder.glob("model*.safetensors"))
    if not (folder / _ADAPTER_CONFIG).is_file():
        if not has_model:
            raise ConfigError(f"{folder} holds no weights. Call trainer.save_model(), or give a checkpoint-N in it.")
        return {"name": str(folder.absolute())}
    if has_model:
        raise ConfigError(f"{folder} holds both a model and an adapter. Move the files of the older one away.")
    adapter = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
    keeps_base = adapter.get("init_lora_weights", True) in _STARTS_THAT_KEEP_THE_BASE
    if adapter["peft_type"] != "LORA" or not keeps_base or any(map(adapter.get, _OTHER_ADAPTERS)):
        raise ConfigError(f"{folder} holds another adapter than plain LoRA. {_MERGE}")
    return {"lora_rank": adapter["r"], "lora_alpha": adapter["lora_alpha"]}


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

    if (Path(path) / "config.json").is_file():
        raise ConfigError(f"{path} is a model without {FOLDER_RECORD}. Give it as model=hf model.name={path}.")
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

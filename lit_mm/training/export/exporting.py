"""A checkpoint as a folder that transformers or peft loads without lit_mm, with the inputs of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from lit_mm.errors import ConfigError, located, warn
from lit_mm.training.checkpoint.bases import base_dtype, naming_keys, with_absolute_names
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.checkpoint.restoring import Restored, restore, restore_detector, untrained
from lit_mm.training.checkpoint.stored_weights import StoredWeights, is_same, tensors_of, vocabulary_weights
from lit_mm.training.export.processor import ServedInputs

_FIX = "Export the whole model, without --adapter."


@dataclass(frozen=True)
class Adapter:
    """What a LoRA run trained, for the files that peft's `PeftModel.from_pretrained` reads."""

    config: Any
    """peft's `LoraConfig`."""
    tensors: dict[str, Tensor]
    """By their names in the base."""
    vocabulary: int | None
    """The number of tokens, where training made room for more than the base has."""

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        # Copies, as safetensors refuses tied weights.
        named = {f"base_model.model.{name}": tensor.detach().clone() for name, tensor in self.tensors.items()}
        save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def save_export(restored: Restored, folder: Path, adapter: Adapter | None = None) -> None:
    """With an `adapter`, that is saved in place of the model."""
    chat_format = restored.chat_format
    inputs = ServedInputs(chat_format, restored.lessons, restored.data, restored.recipe)
    templates = None, *(lesson.template for lesson in restored.lessons.values())
    stops = dict.fromkeys(stop for template in templates for stop in chat_format.stop_ids(template))
    restored.model.generation_config.update(eos_token_id=list(stops), pad_token_id=chat_format.pad_id)
    if adapter:
        adapter.save(folder)
        restored.model.generation_config.save_pretrained(folder)
    else:
        config = restored.model.config
        for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
            part.dtype = restored.model.dtype  # transformers records the type in the outer config only.
        restored.model.save_pretrained(folder)
    inputs.save_processor(folder)
    inputs.save_card(folder, adapter)
    if inputs.left_to_the_card:
        warn(
            f"the exported processor cannot express {inputs.left_to_the_card}. Use the lines in {folder / 'README.md'}."
        )
    for gap in inputs.gaps:
        warn(f"the export differs from training on {gap} `ChatSession` and mode=predict use training's own code.")


def save_detector(checkpoint: Checkpoint, folder: Path, base: Sequence[str], dtype: torch.dtype) -> None:
    """With a processor that sizes images as training did."""
    recipe, model = restore_detector(checkpoint, base)
    task, images = recipe.task, recipe.image_processor
    sides = {"height": task["size"], "width": task["size"]}
    sides = sides if "square" in task else {"shortest_edge": task["size"], "longest_edge": task["max_size"]}
    images.size, images.resample = type(images.size)(**sides), Image.Resampling.BICUBIC
    model.to(dtype).save_pretrained(folder)
    recipe.processor.save_pretrained(folder)


def export(
    checkpoint: str | Path,
    folder: Path,
    trust: bool = False,
    *,
    adapter: bool = False,
    base: Sequence[str] = (),
    dtype: str | None = None,
) -> None:
    """`dtype` is that of a whole model's weights. By default it is the type of the base's files."""
    if folder.is_file() or any(folder.glob("*")):
        raise ConfigError(f"{folder} is not empty. Give a new folder.")
    stored = Checkpoint.open(checkpoint)
    if adapter:
        with located(str(checkpoint)):
            _check_has_adapter(stored)
            restored = untrained(stored, trust, base)
            found = _adapter_of(stored, restored, base)
        save_export(restored, folder, found)
    elif stored.classes:
        save_detector(stored, folder, base, getattr(torch, dtype or "float32"))
    else:
        restored = restore(stored, trust, base, getattr(torch, dtype) if dtype else base_dtype(stored))
        save_export(restored, folder)
    if stored.loader_state.get("slices"):
        warn("the run trained on windows, and the export shrinks a large image whole. mode=predict cuts and merges.")
    if stored.model["quantize"]:
        warn("the run trained on a 4-bit copy of its base. The export uses the base itself, so its answers may differ.")


def _check_has_adapter(checkpoint: Checkpoint) -> None:
    if not StoredWeights(checkpoint).adapted:
        raise ConfigError(f"its run had no model.lora_rank, so it holds no adapter. {_FIX}")
    if naming_keys(checkpoint.model) != ("name",):
        raise ConfigError(f"its base is not one pretrained model that peft could put an adapter on. {_FIX}")


def _adapter_of(checkpoint: Checkpoint, restored: Restored, moved: Sequence[str]) -> Adapter:
    """The low-rank factors, and whole copies of the other layers that changed.

    `restored` has the base's weights, and `moved` is where the base is now.
    """
    try:
        from peft import LoraConfig
    except ImportError:
        raise ConfigError('--adapter needs peft: pip install ".[lora]", or pip install peft.') from None
    stored, held = StoredWeights(checkpoint), tensors_of(restored.model)
    stored.check_fits(restored.model)
    whole = _changed_layers(stored, restored)
    tensors = {
        name: stored.tensor(name) if name in stored.names else tensor
        for name, tensor in held.items()
        if any(name.startswith(f"{layer}.") for layer in whole)
    }
    for layer in stored.adapted:
        tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"] = stored.adapter(layer)
    name = with_absolute_names({**checkpoint.model, "name": moved[0] if moved else checkpoint.model["name"]})["name"]
    trained_on = checkpoint.base.get("name")
    config = LoraConfig(
        r=stored.rank,
        lora_alpha=stored.alpha,
        lora_dropout=checkpoint.model["lora_dropout"],
        target_modules=sorted(stored.adapted),
        modules_to_save=whole or None,
        base_model_name_or_path=name,
        revision=trained_on.revision if trained_on and trained_on.name == name else None,
        inference_mode=True,
    )
    grew = getattr(restored.model, "has_new_tokens", False)
    return Adapter(config, tensors, restored.model.get_input_embeddings().num_embeddings if grew else None)


def _changed_layers(stored: StoredWeights, restored: Restored) -> list[str]:
    """peft carries such a layer whole, which it cannot do with one that has an adapter inside."""
    model, parts = restored.model, restored.chat_format.family.weight_parts
    held, vocabulary = tensors_of(model), vocabulary_weights(model)
    layers = set()
    for name in sorted(stored.names):
        if is_same(held[name], stored.tensor(name)):
            continue
        layer = name.rpartition(".")[0]
        if parts.of(name) == "language" and name not in vocabulary:
            raise ConfigError(
                f"its language model differs from the base's outside the adapter, as in {name}. That comes of "
                f"`init_from`, and an adapter cannot carry it. {_FIX}"
            )
        if not layer or any(adapted.startswith(f"{layer}.") for adapted in stored.adapted):
            raise ConfigError(
                f"{name} has changed, and belongs to no layer that an adapter can carry. {_FIX} "
                f"Or train with {parts.of(name)} in model.freeze."
            )
        layers.add(layer)
    return sorted(layer for layer in layers if not any(layer.startswith(f"{outer}.") for outer in layers))

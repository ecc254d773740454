"""A checkpoint as a folder that transformers or peft loads without lit_mm, with the inputs of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import Template
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from lit_mm.errors import ConfigError, located, warn
from lit_mm.training.checkpoint.bases import naming_keys, with_absolute_names
from lit_mm.training.checkpoint.record import Checkpoint, Lesson
from lit_mm.training.checkpoint.restoring import Restored, restore, restore_detector, restore_faithfully, untrained
from lit_mm.training.checkpoint.stored_weights import StoredWeights, is_same, tensors_of, vocabulary_weights
from lit_mm.training.export.folder import new_folder
from lit_mm.training.export.processor import ServedInputs

_TITLE = "# A model fine-tuned with lit_mm"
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
        self.config.target_modules = sorted(self.config.target_modules)  # peft would write its set in any order.
        self.config.save_pretrained(str(folder))
        # Copies, as safetensors refuses tied weights.
        named = {f"base_model.model.{name}": tensor.detach().clone() for name, tensor in self.tensors.items()}
        save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def save_export(restored: Restored, folder: Path, adapter: Adapter | None = None) -> None:
    """With an `adapter`, that is saved in place of the model."""
    inputs = ServedInputs(restored.chat_format, restored.lessons, restored.data, restored.recipe)
    restored.model.generation_config = inputs.generation_config(restored.model)
    if adapter:
        adapter.save(folder)
        restored.model.generation_config.save_pretrained(folder)
    else:
        config = restored.model.config
        for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
            part.dtype = restored.model.dtype  # transformers records the type in the outer config only.
        restored.model.save_pretrained(folder)
    inputs.processor().save_pretrained(folder)
    has_box_tokens = bool(restored.chat_format.codec.tokens()) and any(
        one.has_boxes for one in restored.lessons.values()
    )
    _save_card(
        folder, "image-text-to-text", restored.lessons, inputs.gaps, adapter=adapter, has_box_tokens=has_box_tokens
    )


def save_detector(checkpoint: Checkpoint, folder: Path, base: Sequence[str], dtype: torch.dtype) -> None:
    """With a processor that sizes images as training did."""
    recipe, model = restore_detector(checkpoint, base)
    task, images = recipe.task, recipe.image_processor
    sides = {"height": task["size"], "width": task["size"]}
    sides = sides if "square" in task else {"shortest_edge": task["size"], "longest_edge": task["max_size"]}
    images.size, images.resample = type(images.size)(**sides), Image.Resampling.BICUBIC
    model.to(dtype).save_pretrained(folder)
    recipe.processor.save_pretrained(folder)
    kind = "zero-shot-object-detection" if recipe.reads_names else "object-detection"
    _save_card(folder, kind, checkpoint.lessons, (), classes=checkpoint.classes)


def _save_card(folder: Path, kind: str, lessons: Mapping[str, Lesson], gaps: Sequence[str], **more: object) -> None:
    """`kind` is the task of transformers' `pipeline`. It also warns of what differs from training."""
    prompts = {
        name: [f"{prompt}\n{lesson.instruction}" if lesson.instruction else prompt for prompt in lesson.prompts]
        for name, lesson in lessons.items()
    }
    levels = {name: lesson.levels for name, lesson in lessons.items() if lesson.levels}
    source = Path(__file__).with_name("model_card.md.jinja").read_text(encoding="utf-8")
    values = {"title": _TITLE, "kind": kind, "prompts": prompts, "levels": levels, "gaps": gaps, "repr": repr, **more}
    (folder / "README.md").write_text(Template(source, trim_blocks=True).render(values), encoding="utf-8")
    if levels:
        warn(f"no processor applies the levels of {', '.join(levels)}. The export's README.md has lines that do.")
    for gap in gaps:
        warn(f"the export differs from training on {gap} mode=predict uses training's own code.")


def export(
    checkpoint: str | Path,
    folder: Path,
    trust: bool = False,
    *,
    adapter: bool = False,
    base: Sequence[str] = (),
    dtype: str | None = None,
) -> None:
    """`dtype` is that of a whole model's weights. By default it is the base's, unless that loses what was learnt."""
    stored = Checkpoint.open(checkpoint)
    with new_folder(folder, _is_export) as draft:
        _save(stored, draft, trust, adapter, base, dtype)
    if stored.loader_state.get("slices"):
        warn("the run trained on windows, and the export shrinks a large image whole. mode=predict cuts and merges.")
    if stored.model["quantize"]:
        warn("the run trained on a 4-bit copy of its base. The export uses the base itself, so its answers may differ.")


def _is_export(folder: Path) -> bool:
    return (folder / "README.md").is_file() and _TITLE.encode() in (folder / "README.md").read_bytes()


def _save(stored: Checkpoint, folder: Path, trust: bool, adapter: bool, base: Sequence[str], dtype: str | None) -> None:
    if adapter:
        with located(stored.path):
            _check_has_adapter(stored)
            restored = untrained(stored, trust, base)
            found = _adapter_of(stored, restored, base)
        save_export(restored, folder, found)
    elif stored.classes:
        save_detector(stored, folder, base, getattr(torch, dtype or "float32"))
    elif dtype:
        save_export(restore(stored, trust, base, getattr(torch, dtype)), folder)
    else:
        save_export(restore_faithfully(stored, trust, base), folder)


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

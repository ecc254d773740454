"""What a LoRA run trained, in the files that peft's `PeftModel.from_pretrained` reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lit_mm.errors import ConfigError
from lit_mm.training.checkpoint.bases import naming_keys, with_absolute_names
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.checkpoint.restoring import Restored
from lit_mm.training.checkpoint.stored_weights import StoredWeights, is_same, tensors_of, vocabulary_weights
from lit_mm.training.export.model_card import AdapterBase

_FIX = "Export the whole model, without --adapter."


@dataclass(frozen=True)
class Adapter:
    base: AdapterBase
    config: Any
    """peft's `LoraConfig`."""
    tensors: dict[str, Tensor]
    """By their names in the base."""

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        # Copies, as safetensors refuses tied weights.
        named = {f"base_model.model.{name}": tensor.detach().clone() for name, tensor in self.tensors.items()}
        save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def check_has_adapter(checkpoint: Checkpoint) -> None:
    if not StoredWeights(checkpoint).adapted:
        raise ConfigError(f"its run had no model.lora_rank, so it holds no adapter. {_FIX}")
    if naming_keys(checkpoint.model) != ("name",):
        raise ConfigError(f"its base is not one pretrained model that peft could put an adapter on. {_FIX}")


def adapter_of(checkpoint: Checkpoint, untrained: Restored, moved: Sequence[str]) -> Adapter:
    """The low-rank factors, and whole copies of the other layers that changed. `moved` is where the base is now."""
    try:
        from peft import LoraConfig
    except ImportError:
        raise ConfigError('--adapter needs peft: pip install ".[lora]", or pip install peft.') from None
    stored, held = StoredWeights(checkpoint), tensors_of(untrained.model)
    stored.check_fits(untrained.model)
    whole = _changed_layers(stored, untrained)
    tensors = {
        name: stored.tensor(name) if name in stored.names else tensor
        for name, tensor in held.items()
        if any(name.startswith(f"{layer}.") for layer in whole)
    }
    for layer in stored.adapted:
        tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"] = stored.adapter(layer)
    base = _base_of(checkpoint, untrained.model, moved)
    config = LoraConfig(
        r=stored.rank,
        lora_alpha=stored.alpha,
        lora_dropout=checkpoint.model["lora_dropout"],
        target_modules=sorted(stored.adapted),
        modules_to_save=whole or None,
        base_model_name_or_path=base.name,
        revision=base.revision,
        inference_mode=True,
    )
    return Adapter(base, config, tensors)


def _changed_layers(stored: StoredWeights, untrained: Restored) -> list[str]:
    """peft carries such a layer whole, which it cannot do with one that has an adapter inside."""
    model, parts = untrained.model, untrained.chat_format.family.weight_parts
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


def _base_of(checkpoint: Checkpoint, model: Any, moved: Sequence[str]) -> AdapterBase:
    settings, stored = checkpoint.model, checkpoint.base.get("name")
    name = with_absolute_names({**settings, "name": moved[0] if moved else settings["name"]})["name"]
    revision = stored.revision if stored and stored.name == name else None
    grew = getattr(model, "has_new_tokens", False)
    return AdapterBase(name, revision, model.get_input_embeddings().num_embeddings if grew else None)

"""What a run puts into its checkpoints: its settings, its base, and the tensors that the base does not supply."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_mm.errors import located
from lit_mm.models.adapters import adapted_layers
from lit_mm.models.detector import classes_of
from lit_mm.pipeline.hyperparameters import storable
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.training.checkpoint.bases import find_base, with_absolute_names
from lit_mm.training.checkpoint.record import VERSION, BaseModel
from lit_mm.training.checkpoint.stored_weights import (
    StoredWeights,
    is_same,
    plain_name,
    tensors_of,
    vocabulary_weights,
)
from lit_mm.training.config.settings import Keywords, Settings, rule_of
from lit_mm.training.detector_module import DetectorModule
from lit_mm.training.export.processor import budget_of, lesson_of


def stored_sections(settings: Settings) -> Keywords:
    """The sections that a checkpoint stores whole. Their paths are absolute, as it may be used from another folder."""
    optimizer, schedule = settings.optimization
    return {
        "model": with_absolute_names(settings.model),
        "data": storable(settings.data),
        "optimizer": optimizer.config(),
        "schedule": schedule.config(),
    }


class RecordRun(Callback):
    """Puts the record of the run into each checkpoint, and takes out the weights that the base supplies."""

    def __init__(self, settings: Settings, trained_categories: list[str], train: Mapping[str, OpenEntry]) -> None:
        self._settings, sections = settings, stored_sections(settings)
        run = {key: value for key, value in settings.values().items() if rule_of((key,)).taken and key not in sections}
        trainer = {key: value for key, value in settings.trainer.items() if rule_of(("trainer", key)).taken}
        self._stored = {
            **sections,
            "run": run | {"trainer": trainer},
            "trained_categories": trained_categories,
            "lessons": {name: asdict(lesson_of(entry)) for name, entry in train.items()},
        }
        self._base: dict[str, BaseModel] | None = None
        self._own: set[str] = set()
        """The weights that differ from the base, or may."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The first time, the model has not trained yet and Lightning has not loaded `ckpt`."""
        if self._base is not None:
            return
        model, earlier = pl_module.model, self._settings.origin
        self._base = find_base(self._settings.model, earlier) if self._settings.trains else {}
        if earlier and self._settings.lightning_ckpt:
            stored, tensors = StoredWeights(earlier), tensors_of(model)
            with located(earlier.path):
                stored.check_fits(model)
                stored.check_same_adapters(model)
            frozen = (name for name in stored.names if self._base and not tensors[name].requires_grad)
            self._own |= {name for name in frozen if not is_same(tensors[name], stored.tensor(name))}
        self._note_own(model)
        pl_module.strict_loading = False  # The checks above are strict in its place, and know what the base supplies.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Another callback may let a weight train for some epochs only."""
        self._note_own(pl_module.model)

    def _note_own(self, model: Any) -> None:
        tensors = tensors_of(model)
        self._own |= {name for name, tensor in tensors.items() if tensor.requires_grad}
        self._own |= {plain_name(name) for name in getattr(model, "new_weights", ())}
        # Buffers, such as a batch norm's, change in a frozen part too.
        self._own |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
        if getattr(model, "has_new_tokens", False):
            self._own |= vocabulary_weights(model)
        if self._base and "vision" in self._base:  # Neither of a composed model's halves has the projector.
            self._own |= {name for name in tensors if "multi_modal_projector." in name}

    def _from_base(self, model: Any) -> set[str]:
        if not self._base or self._settings.checkpoint.all_weights:
            return set()
        self._note_own(model)
        tensors = tensors_of(model)
        own = {id(tensors[name]) for name in self._own & tensors.keys()}  # A tied weight has several names.
        return {name for name, tensor in tensors.items() if id(tensor) not in own}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        from_base, tensors = self._from_base(pl_module.model), checkpoint["state_dict"]
        for key in [key for key in tensors if plain_name(key.removeprefix("model.")) in from_base]:
            del tensors[key]
        checkpoint["lit_mm"] = {
            "version": VERSION,
            **self._stored,
            "base": {key: asdict(model) for key, model in (self._base or {}).items()},
            "from_base": sorted(from_base),
            "adapted": sorted(adapted_layers(pl_module.model)),
            **self._vocabulary(pl_module),
        }

    def _vocabulary(self, pl_module: Any) -> Keywords:
        """What the model's outputs stand for, and for a language model the image budget that its family chose."""
        if isinstance(pl_module, DetectorModule):
            return {"added_tokens": None, "classes": classes_of(pl_module.model)}
        data, chat_format = self._stored["data"], pl_module.data.pipeline.chat_format
        return {
            "data": data | {"image_tokens": budget_of(chat_format.family, (), data).tokens},
            "added_tokens": dict(chat_format.tokenizer.get_added_vocab()),
        }

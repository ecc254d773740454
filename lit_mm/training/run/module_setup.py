"""A run's LightningModule, with the weights that it starts from."""

import torch

from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError, located, warn
from lit_mm.models.recipes import Recipe, fit_vocabulary, opened
from lit_mm.models.tuning import Tuning
from lit_mm.training.checkpoint.files import read_checkpoint
from lit_mm.training.checkpoint.stored_weights import load_weights
from lit_mm.training.config.optimization import Optimization
from lit_mm.training.config.precision import is_sharded
from lit_mm.training.config.settings import Settings
from lit_mm.training.losses.dpo import has_pairs
from lit_mm.training.module import VisionLanguageModule
from lit_mm.training.speed.placement import freeze_unless_training

_UNSHARDABLE = ("adafactor", "torch.optim.Adafactor")


def build_module(
    settings: Settings, recipe: Recipe, tuning: Tuning, data: MultimodalDataModule
) -> VisionLanguageModule:
    optimization = Optimization.of(settings)
    if settings["mode"] == "fit" and is_sharded(settings) and optimization.optimizer.name in _UNSHARDABLE:
        raise ConfigError("torch's Adafactor cannot update sharded weights. Use optimizer=adamw, or trainer=ddp.")
    if settings["mode"] == "fit" and not has_pairs(data.pipeline):
        _warn_of_dpo_settings(tuning)
    torch.manual_seed(settings["seed"])
    parts = data.pipeline.chat_format.family.weight_parts
    model = fit_vocabulary(opened(recipe) if tuning.dtype else recipe.build(), data.tokenizer)

    def start(placed: torch.nn.Module) -> None:
        if path := settings["init_from"]:
            checkpoint = read_checkpoint(path)
            with located(path):
                load_weights(placed, checkpoint, data.tokenizer)

    module = VisionLanguageModule(model, tuning, parts, *optimization, start=start)
    freeze_unless_training(module.model, settings)
    if settings["mode"] == "fit" and module.features.cache is not None:
        module.features.cache.check_training()  # Now, and not after a first validation.
    return module


def _warn_of_dpo_settings(tuning: Tuning) -> None:
    defaults = vars(Tuning()).items()
    if idle := [f"model.{key}" for key, value in defaults if key.startswith("dpo_") and getattr(tuning, key) != value]:
        warn(f"no entry has the task `preference`, so {', '.join(idle)} can have no effect.")

"""One line for a GPU that has run out of memory, with the setting to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_mm.errors import LitMMError
from lit_mm.models.memory_estimate import capacity
from lit_mm.training.config.settings import Settings
from lit_mm.training.module import VisionLanguageModule

_LEFT_FOR_ACTIVATIONS = 0.15
"""If the weights and their optimizer leave less than this share of the device, smaller batches will not do."""


@contextmanager
def naming_the_fix(module: VisionLanguageModule, settings: Settings) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        training = settings.trains and module.model.training
        fix = _for_training(module, settings) if training else _for_scoring(settings)
        raise LitMMError(f"the GPU ran out of memory in {'training' if training else 'evaluation'}. {fix}") from error


def _for_scoring(settings: Settings) -> str:
    asked, least = settings.data["eval_batch_size"], settings.data["batch_size"]
    if not asked and settings.is_sharded:  # Its batch was sized to the device, and cannot be halved.
        return f"Set data.eval_batch_size={least}."
    if (rows := asked or least) > 1:
        return f"Set data.eval_batch_size={rows // 2}."
    return "Lower data.max_tiles, or the entry's max_new_tokens."


def _for_training(module: VisionLanguageModule, settings: Settings) -> str:
    """The first of the changes that keep the result, unless the weights alone are too many."""
    tuning, trainer, rows = module.tuning, module.trainer, settings.data["batch_size"]
    available = capacity(trainer.strategy.root_device, trainer.num_devices)
    weights_fill_it = module.memory and available and module.memory.total > (1 - _LEFT_FOR_ACTIVATIONS) * available
    starts_anew = not settings.ckpt and trainer.global_step == 0  # A resume cannot change the accumulation.
    if not weights_fill_it and starts_anew and rows > 1:
        parts = next(divisor for divisor in range(2, rows + 1) if rows % divisor == 0)
        accumulation = parts * trainer.accumulate_grad_batches
        return f"Set data.batch_size={rows // parts} trainer.accumulate_grad_batches={accumulation}."
    if not weights_fill_it and not tuning.gradient_checkpointing:
        return "Set model.gradient_checkpointing=true."
    if not tuning.lora_rank:
        return "Set model.lora_rank=16, or share the weights among several GPUs with trainer=fsdp."
    if not tuning.quantize:
        return "Set model.quantize=nf4, or share the weights among several GPUs with trainer=fsdp."
    return "Lower data.max_tiles or data.max_length."

"""Bring a model's weights from their files to the device, in the types that they are held in."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_mm.errors import warn
from lit_mm.models.adapters import adapted_weights, quantize
from lit_mm.models.memory_estimate import MemoryEstimate, capacity, in_units
from lit_mm.models.options import Choice
from lit_mm.models.tuning import Tuning
from lit_mm.models.varlen import keep_attention_off_cudnn
from lit_mm.models.weight_types import hold_weights, return_freed_blocks
from lit_mm.runtime.console import show
from lit_mm.training.config.settings import Settings
from lit_mm.training.sharded_strategy import shard

Start = Callable[[Any], object]
"""Changes a model's weights, in place, to those that a run starts from."""


def freeze_unless_training(model: Any, settings: Settings) -> None:
    """Where nothing trains, all weights but the adapters are to be held in `model.dtype`.

    A `ckpt` in its own type is held as its run held it, so that it scores the same.
    """
    dtype, origin = settings.model.get("dtype"), settings.origin
    if settings.trains or dtype in (None, "float32"):
        return
    if settings.ckpt and origin and origin.model["dtype"] == dtype:
        return
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            weight.requires_grad_(False)


def place_weights(model: Any, tuning: Tuning, trainer: Trainer, start: Start | None = None) -> None:
    """`start` comes after the weights that train are float32, and before any are quantized."""
    strategy = trainer.strategy
    keep_attention_off_cudnn()
    if strategy.root_device.type == "cpu" and (tuning.quantize or tuning.frozen_type != torch.float32):
        return_freed_blocks()
    if isinstance(strategy, ModelParallelStrategy):
        gather_as = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
        shard(model, strategy.device_mesh["data_parallel"], tuning.frozen_type, gather_as)
    elif tuning.dtype or tuning.quantize:
        hold_weights(model, tuning.frozen_type, strategy.root_device, adapted_weights(model) if tuning.quantize else ())
    if start:
        start(model)
    if tuning.quantize:
        quantize(model, tuning.frozen_type, strategy.root_device)


def estimate_memory(model: Any, tuning: Tuning, optimizer: Choice, trainer: Trainer) -> MemoryEstimate:
    shards = trainer.world_size if isinstance(trainer.strategy, ModelParallelStrategy) else 1
    return MemoryEstimate.of(model, tuning, optimizer, shards)


def report_memory(estimate: MemoryEstimate, trainer: Trainer, training: bool) -> None:
    if not trainer.is_global_zero:
        return
    if training:
        show(f"Memory per device: {estimate}. Activations come on top.")
    needed = estimate.total if training else estimate.weights
    available = capacity(trainer.strategy.root_device, trainer.num_devices)
    if available is not None and needed > available:
        fixes = (
            "model.lora_rank=16, model.dtype=bfloat16, model.quantize=nf4"
            if training
            else "model.dtype=bfloat16 with model.freeze=[vision,projector,language],"
        )
        warn(
            f"this run needs at least {in_units(needed)} per device, and has {in_units(available)}. "
            f"Try {fixes} or trainer=fsdp: see docs/memory.md."
        )

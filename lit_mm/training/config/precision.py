"""The precision that a run computes in, and the type that it holds frozen weights in. Each follows the other."""

from dataclasses import replace

import torch

from lit_mm.errors import ConfigError, check_choice, located
from lit_mm.models.adapters import bitsandbytes
from lit_mm.models.options import DTYPES
from lit_mm.training.config.settings import Settings

_MIXED = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}
"""The precision under which weights of each 16-bit type work together with float32 ones."""
_ALIASES = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true"}


def default_precision(accelerator: str) -> str:
    if accelerator == "cpu" or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def precision_of(settings: Settings) -> str:
    trainer = settings.trainer
    if given := trainer.get("precision"):
        return _ALIASES.get(str(given), str(given))
    # In 16 bits, the corners of a detector's boxes would be rounded to several pixels.
    default = "32-true" if settings.has_detector else default_precision(trainer["accelerator"])
    precision = _MIXED.get(settings.model.get("dtype", ""), default)
    # Lightning has no loss scaling for sharded weights.
    return "32-true" if precision == "16-mixed" and settings.is_sharded else precision


def with_types(settings: Settings) -> Settings:
    """With `model.dtype` filled in: from the checkpoint if there is one, else by the device."""
    dtype = settings.model.get("dtype")
    if dtype is None and settings.origin:
        dtype = settings.origin.model["dtype"]
    if dtype is None:
        native = default_precision(settings.trainer["accelerator"])
        dtype = "bfloat16" if native == precision_of(settings) == "bf16-mixed" else "float32"
    with located("model"):
        check_choice("dtype", dtype, DTYPES)
    settings = replace(settings, model={**settings.model, "dtype": dtype})
    if dtype != "float32":
        _check_16_bits(settings, dtype)
    if settings.model.get("quantize"):
        if settings.is_sharded:
            raise ConfigError("trainer=fsdp cannot shard 4-bit weights. Use trainer=ddp, or model.quantize=null.")
        bitsandbytes()
    if settings.is_sharded and precision_of(settings) == "16-mixed":
        raise ConfigError("trainer=fsdp cannot compute in 16-mixed. Set trainer.precision=null.")
    return settings


def _check_16_bits(settings: Settings, dtype: str) -> None:
    native, precision = default_precision(settings.trainer["accelerator"]), precision_of(settings)
    if dtype == "bfloat16" and native == "16-mixed":
        raise ConfigError("model.dtype is bfloat16, which this GPU lacks. Set model.dtype=float16 or float32.")
    if dtype == "float16" and (native == "32-true" or settings.is_sharded):
        raise ConfigError("model.dtype=float16 needs a GPU and no trainer=fsdp. Set model.dtype=bfloat16 or float32.")
    if precision != _MIXED[dtype]:
        raise ConfigError(
            f"model.dtype={dtype} computes in {_MIXED[dtype]}, and not in {precision}. "
            "Set trainer.precision=null, or model.dtype=float32."
        )
    if settings.is_sharded and torch.__version__ < "2.8":
        raise ConfigError("FSDP needs torch 2.8 to mix types of weights. Upgrade torch, or set model.dtype=float32.")

"""Low-rank adapters on linear layers, through peft, and QLoRA's frozen layers in bitsandbytes' 4-bit NormalFloat."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear

from lit_mm.errors import ConfigError
from lit_mm.models.weight_types import release_pages

BYTES_PER_WEIGHT = 1 / 2 + 1 / 64 + 4 / (64 * 256)
"""Each 64 weights share a scale of one byte, and each 256 scales one of four."""


def add_adapters(model: Any, targets: list[str], rank: int, alpha: int | None, dropout: float) -> None:
    """Put an adapter on each linear layer among `targets`, in place, so that `model` stays a transformers model."""
    try:
        from peft import LoraConfig, LoraModel
    except ImportError:
        raise ConfigError('LoRA needs peft 0.22 or later: pip install ".[lora]", or pip install -U peft.') from None
    modules = dict(model.named_modules())
    layers = [name for name in targets if isinstance(modules[name], torch.nn.Linear)]
    config = LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, lora_dropout=dropout, target_modules=layers)
    # peft rounds an adapter to its layer's type, so each layer shows a float32 stand-in meanwhile.
    weights = {modules[name].weight: modules[name].weight.data for name in layers}
    for weight in weights:
        weight.data = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
    try:
        LoraModel(model, config, "default")
    finally:
        for weight, values in weights.items():
            weight.data = values


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`; any other model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def attach_adapter(layer: torch.nn.Module, down: Tensor, up: Tensor) -> None:
    """For inference, without peft: the layer adds `up @ down @ input`, in float32. Its state dict stays the same."""
    layer.register_buffer("adapter_down", down.to(torch.float32, copy=True), persistent=False)
    layer.register_buffer("adapter_up", up.to(torch.float32, copy=True), persistent=False)
    layer.register_forward_hook(_with_adapter)


def _with_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return (output + linear(linear(inputs[0].float(), layer.adapter_down), layer.adapter_up)).to(output.dtype)


def bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise ConfigError('model.quantize needs bitsandbytes: pip install ".[qlora]".') from None
    return bitsandbytes


def adapted_layers(model: torch.nn.Module) -> dict[str, Any]:
    """The layers that have an adapter of peft's, by name."""
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}


def adapted_weights(model: torch.nn.Module) -> list[str]:
    """The names of the frozen weights of those layers, which `quantize` takes to 4 bits."""
    return [f"{name}.base_layer.weight" for name in adapted_layers(model)]


def quantize(model: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for layer in adapted_layers(model).values():
        layer.base_layer = FourBitLinear(layer.base_layer, dtype, device)


class FourBitLinear(torch.nn.Module):
    """Its state dict has the weight as it was before, so a checkpoint is the same with and without quantizing.

    That weight stays on the host, where it takes no memory while it is a map of the base's file.
    """

    def __init__(self, linear: torch.nn.Linear, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self._dtype, self._matmul = dtype, bitsandbytes().matmul_4bit
        self._quantize(linear.weight.data, device)
        self.register_state_dict_post_hook(FourBitLinear._save_the_original)
        self.register_load_state_dict_pre_hook(FourBitLinear._quantize_the_loaded)

    def _quantize(self, original: Tensor, device: torch.device) -> None:
        self._original = original.cpu()
        # Moving a `Params4bit` quantizes it, and later takes its scales along.
        unmoved = bitsandbytes().nn.Params4bit(
            original.to(self._dtype), requires_grad=False, quant_type="nf4", compress_statistics=True
        )
        self.weight: Parameter = unmoved.to(device)
        release_pages(original)

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self._dtype)
        scales = self.weight.quant_state  # type: ignore[attr-defined]
        return self._matmul(inputs.to(self._dtype), self.weight.t(), bias=bias, quant_state=scales)

    def _save_the_original(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        state[f"{prefix}weight"] = self._original

    def _quantize_the_loaded(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        if (key := f"{prefix}weight") in state:
            self._quantize(state[key], self.weight.device)
            state[key] = self.weight

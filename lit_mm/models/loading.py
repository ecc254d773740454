"""Open a pretrained model without reading it: each weight is a memory map of its file, in the type it is stored in."""

import json
from collections import Counter
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from lit_mm.families.processors import load
from lit_mm.models.weight_types import release_pages
from lit_mm.runtime.transformers_private import built_in_float32


def load_model(kind: str, name: str, mapped: bool, **options: Any) -> Any:
    """In float32 unless `mapped`. `model.new_weights` names the weights that the files lack, which are random."""
    from transformers.utils.import_utils import is_env_variable_true

    # By default transformers would fetch kernels from the Hub when the model on a GPU next changes its mode.
    options["use_kernels"] = is_env_variable_true("USE_HUB_KERNELS")
    stored = _stored_tensors(name) if mapped else {}
    sizes = Counter[torch.dtype]()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.numel()
    # transformers maps the tensors that have the type it is asked for, and converts the others.
    dtype = max(sizes, key=lambda found: sizes[found], default=torch.float32)
    model, loading = load(kind, name, dtype=dtype, output_loading_info=True, **options)
    if dtype != torch.float32:
        if not _undo_rounding(model, {key: tensor for key, tensor in stored.items() if tensor.dtype != dtype}):
            return load_model(kind, name, False, **options)
        _remake_buffers(model)
    model.new_weights = set(loading["missing_keys"])
    return model


def _stored_tensors(name: str) -> dict[str, torch.Tensor]:
    """The floating-point ones, mapped. Empty where the model has no safetensors files."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = {key: tensor for path in _weight_files(name) for key, tensor in load_file(path).items()}
    except (OSError, ValueError, SafetensorError):
        return {}  # Loading the model meets the same fault, and reports it.
    return {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point() and tensor.itemsize > 1}


def _weight_files(name: str) -> list[Any]:
    from transformers.utils import cached_file

    try:
        return [cached_file(name, "model.safetensors")]
    except OSError:
        index: Any = cached_file(name, "model.safetensors.index.json")
    return [cached_file(name, file) for file in set(json.loads(Path(index).read_bytes())["weight_map"].values())]


def _undo_rounding(model: Any, others: dict[str, torch.Tensor]) -> bool:
    """Put back the tensors that are stored in another type than most. False if one of them cannot be found.

    transformers renames the start of a name, so each is known by its name's end, its shape and its rounded values.
    """
    held = model.state_dict(keep_vars=True)
    for key, tensor in others.items():
        alike = [name for name in held if held[name].shape == tensor.shape]
        alike.sort(key=lambda name: -_shared_ending(name, key))
        if not alike or not torch.equal(held[alike[0]], tensor.to(held[alike[0]].dtype)):
            return False
        held[alike[0]].data = tensor
        release_pages(tensor)
    return True


def _shared_ending(first: str, second: str) -> int:
    backwards = zip(reversed(first), reversed(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], backwards)))


def _remake_buffers(model: Any) -> None:
    """Buffers that the model computes, such as Gemma's scale of the embeddings, were rounded to the weights' type."""
    stored = model.state_dict()
    rounded = {
        name: buffer
        for name, buffer in model.named_buffers()
        if name not in stored and buffer.dtype in (torch.float16, torch.bfloat16)
    }
    if rounded:
        exact = skeleton_of(model)
        for name, buffer in rounded.items():
            buffer.data = exact.get_buffer(name)


def skeleton_of(model: Any, **options: Any) -> Any:
    """The same architecture in float32, with real buffers and with its weights on the meta device."""

    def to_meta(module: torch.nn.Module, name: str, weight: Parameter) -> Any:
        return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        return built_in_float32(type(model), deepcopy(model.config), **options)

"""Convert each weight to the type that it is held in: `model.dtype` if it is frozen, and float32 if it trains.

The weights are converted one by one, and the host's memory that each took goes back to the system.
"""

import ctypes
import mmap
import platform
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_mm.runtime.transformers_private import delicate_parts

_IN_USE, _OF_A_FILE = np.uint64(0b11 << 62), np.uint64(1 << 61)
"""Bits of an entry in Linux's /proc/self/pagemap: the page is in memory or swapped out; a file holds its content."""
_M_MMAP_THRESHOLD = -3
"""The option of glibc's `mallopt` for the size from which a block has pages of its own."""


def held_types(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By the weight's name. A model may name weights that are too delicate for 16 bits, and those stay float32."""
    delicate = delicate_parts(model, dtype)
    return {
        name: torch.float32 if weight.requires_grad or any(f".{part}." in f".{name}." for part in delicate) else dtype
        for name, weight in model.named_parameters()
        if weight.is_floating_point()
    }


def hold_weights(model: Any, dtype: torch.dtype, device: torch.device | None = None, skip: Collection[str] = ()) -> Any:
    """Convert the weights one by one, in place. Float32 buffers, such as RoPE's frequencies, stay so.

    Those in `skip` stay as they are, unless `copy_into` gives them new values.
    """
    for name, held in held_types(model, dtype).items():
        weight = model.get_parameter(name)
        if name in skip:
            weight.type_if_changed = torch.promote_types(weight.dtype, held)
        else:
            source = weight.data
            weight.data = source.to(device, held)
            release_pages(source)
    widen_buffers(model, dtype)
    if dtype != torch.float32:
        let_types_mix(model)
    return model


def widen_buffers(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """A buffer that was stored in another 16-bit type than `dtype` becomes float32. None is ever rounded."""
    for buffer in model.buffers():
        if buffer.dtype in {torch.float16, torch.bfloat16} - {dtype}:
            buffer.data = buffer.float()


def let_types_mix(model: Any) -> None:
    """Mend the places where autocast does not join a float32 part to one of 16 bits."""
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm | torch.nn.GroupNorm) and module.weight is not None:
            module.register_forward_pre_hook(_in_the_norms_type)
    if model.config.model_type == "smolvlm":
        model.get_input_embeddings().register_forward_hook(partial(_in_the_towers_type, model))


def _in_the_towers_type(model: Any, embeddings: torch.nn.Module, inputs: object, output: Tensor) -> Tensor:
    """SmolVLM gives an image's features the type of its first weight, and puts them among the tokens' embeddings."""
    return output.to(model.dtype)


def _in_the_norms_type(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """On the CPU autocast leaves norms alone, and one of 16 bits refuses float32."""
    if inputs and inputs[0].is_cpu and norm.weight.dtype != torch.float32:
        return inputs[0].to(norm.weight.dtype), *inputs[1:]
    return inputs


def own_rows(weight: Tensor) -> slice:
    """The rows that this rank holds of a weight that FSDP has sharded; all rows of any other."""
    if not isinstance(weight, DTensor) or not weight.placements[0].is_shard(0):
        return slice(None)
    mesh = weight.device_mesh
    rows = -(-len(weight) // mesh.size())
    return slice(mesh.get_local_rank() * rows, (mesh.get_local_rank() + 1) * rows)


def type_of_new_values(weight: Tensor) -> torch.dtype:
    """The type that `copy_into` leaves the weight in."""
    return getattr(weight, "type_if_changed", weight.dtype)


def local_part(weight: Tensor) -> Tensor:
    """Its `own_rows`."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


@torch.no_grad()
def copy_into(weight: Tensor, source: Tensor) -> None:
    """Copy a whole tensor's values. Of a sharded weight's, only this rank's rows are read."""
    if isinstance(weight, DTensor):
        weight.to_local().copy_(source[own_rows(weight)])
    elif (dtype := type_of_new_values(weight)) != weight.dtype:
        weight.data = source.to(weight.device, dtype, copy=True)
    else:
        weight.copy_(source)
    release_pages(source)


def return_freed_blocks() -> None:
    """From now on a large tensor's memory goes back to the system when it is freed.

    glibc otherwise keeps blocks of up to 32 MB, and the gaps between them can grow to twice a 4-bit model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def release_pages(tensor: Tensor) -> None:
    """The tensor keeps its values, and is read from its file again if it is used.

    Nothing happens to a tensor that is not mapped or has been written to, nor on other systems than Linux.
    """
    if tensor.device.type != "cpu" or not tensor.is_contiguous():
        return
    first = -(-tensor.data_ptr() // mmap.PAGESIZE)
    count = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE - first
    if count <= 0:
        return
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(8 * first)
            pages = np.frombuffer(table.read(8 * count), np.uint64)
    except OSError:
        return
    used = pages[pages & _IN_USE != 0]
    if len(pages) == count and len(used) and (used & _OF_A_FILE).all():
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)

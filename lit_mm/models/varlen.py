"""Attention over a flat row, in which samples or images lie end to end and do not see each other."""

from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lit_mm.runtime.transformers_private import attending_through

_NAME = "lit_mm_flash_varlen"
"""Qwen's towers hand over all images at once only to an attention whose name has "flash" in it."""
_UNBOUNDED = 2**30
"""A window that hides nothing. Without a window torch may choose cuDNN, which plans anew for each shape."""
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_HAS_KERNEL = torch.__version__ >= "2.11"

if _HAS_KERNEL:
    from torch.nn.attention.varlen import varlen_attn


def keep_attention_off_cudnn() -> None:
    """For this process. cuDNN plans anew for each shape, and nearly every batch and generated token has a new one."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why torch's kernel for flat rows cannot compute in this type on this device."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "their kernel needs a GPU of the Ampere generation or later"
    if dtype == torch.float32:
        return "their kernel computes in 16 bits only"
    return None if _HAS_KERNEL else "their kernel needs torch 2.11"


def attending_by_boundaries(config: Any) -> AbstractContextManager[None]:
    """The layers that have this config use `attention` meanwhile, and transformers makes no mask for them."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, attention)
    return attending_through(config, _NAME)


def attention(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    scaling: float | None = None,
    dropout: float = 0.0,
    **more: Any,
) -> tuple[Tensor, None]:
    """One of transformers' attention functions. It takes (1, heads, tokens, width) and gives (1, tokens, heads, width).

    `cu_seq_lens_q` holds 0 and the end of each sample, and no sample is longer than `max_length_q`.
    """
    if dropout or attention_mask is not None or any(more.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("variable-length attention has no mask, dropout, soft-capping, sinks or bias")
    if "sliding_window" not in more and getattr(getattr(layer, "config", None), "sliding_window", None):
        raise NotImplementedError("the model's sliding window is only in its mask, which flat rows do not have")
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
    if (queries_per_key := query.shape[1] // key.shape[1]) > 1:
        key, value = (part.repeat_interleave(queries_per_key, dim=1) for part in (key, value))
    behind = (more.get("sliding_window") or 0) - 1
    window = (behind, 0) if layer.is_causal else (_UNBOUNDED, _UNBOUNDED)
    ends, longest = cu_seq_lens_q, max_length_q
    if kind == "cuda" and dtype != torch.float32:
        attended: Any = varlen_attn(query, key, value, ends, ends, longest, longest, scale=scaling, window_size=window)
    else:
        attended = _sample_by_sample(query, key, value, ends, scaling, *window)
    return attended[None], None


def _looped(
    query: Tensor, key: Tensor, value: Tensor, ends: list[int], scale: float | None, behind: int, ahead: int
) -> Tensor:
    """What the kernel computes, in the type of its inputs. Each tensor is (tokens, heads, width)."""
    attended = []
    for start, end in pairwise(dict.fromkeys(ends)):
        own: Any = [part[None, start:end].transpose(1, 2) for part in (query, key, value)]
        seen = None
        if 0 <= behind < end - start:
            seen = query.new_ones((end - start, end - start), dtype=torch.bool).tril().triu(-behind)
        options: Any = {"attn_mask": seen, "is_causal": seen is None and not ahead, "scale": scale}
        attended.append(scaled_dot_product_attention(*own, **options))
    return torch.cat(attended, dim=2)[0].transpose(0, 1).contiguous()


# The loop reads the boundaries' values, which compiled code cannot do. As an operator it is opaque, like the kernel.
@torch.library.custom_op("lit_mm::sample_by_sample", mutates_args=())
def _sample_by_sample(
    query: Tensor, key: Tensor, value: Tensor, ends: Tensor, scale: float | None, behind: int, ahead: int
) -> Tensor:
    return _looped(query, key, value, ends.tolist(), scale, behind, ahead)


# torch 2.6 cannot infer this from `list[Tensor]`.
_SCHEMA = "(Tensor of_output, Tensor[] inputs, Tensor ends, float? scale, SymInt behind, SymInt ahead) -> Tensor[]"


@torch.library.custom_op("lit_mm::sample_by_sample_backward", mutates_args=(), schema=_SCHEMA)
def _gradients(
    of_output: Tensor, inputs: list[Tensor], ends: Tensor, scale: float | None, behind: int, ahead: int
) -> list[Tensor]:
    forward = partial(_looped, ends=ends.tolist(), scale=scale, behind=behind, ahead=ahead)
    return [gradient.contiguous() for gradient in torch.func.vjp(forward, *inputs)[1](of_output)]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, ends = ctx.saved_tensors
    return *_gradients(of_output, inputs, ends, *ctx.options), None, None, None, None


_sample_by_sample.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))
_gradients.register_fake(lambda of_output, inputs, *_: [part.new_empty(part.shape) for part in inputs])
_sample_by_sample.register_autograd(_backward, setup_context=_keep_inputs)

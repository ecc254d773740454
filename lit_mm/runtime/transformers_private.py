"""All our uses of transformers' private names, and our patches of its models' insides.

tests/test_private_names.py fails when one of these names goes.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lit_mm.runtime.patching import attribute_replaced, forward_replaced


def built_in_float32(kind: Any, config: Any, **options: Any) -> Any:
    """A model of the class `kind` with random weights. `options` are those of `from_pretrained`."""
    return kind._from_config(config, dtype=torch.float32, **options)


def delicate_parts(model: Any, dtype: torch.dtype) -> set[str]:
    """The names of the modules whose weights the model wants in float32 when the others are in `dtype`."""
    in_any_type = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    in_float16 = getattr(model, "_keep_in_fp32_modules", None) or ()
    return {*in_any_type, *(in_float16 if dtype == torch.float16 else ())}


def attention_of(config: Any) -> str:
    """The name of the attention function of the layers that have this config, such as `sdpa`."""
    return config._attn_implementation or ""


@contextmanager
def attending_through(config: Any, name: str) -> Iterator[None]:
    """`set_attn_implementation` would take a name with "flash" in it for that of a flash-attn package."""
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


def unrecorded(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Turn off the hooks within a block by which transformers can record its attention weights.

    LLaVA's tower gets them when it is asked for its hidden states, and torch 2.11 cannot compile them.
    """
    from transformers.utils.output_capturing import _active_collector

    def call(*positional: Any, **named: Any) -> Any:
        earlier = _active_collector.set(None)
        output = forward(*positional, **named)
        _active_collector.reset(earlier)
        return output

    return call


def qwen_patches_as_a_product(tower: Any) -> AbstractContextManager[None]:
    """Embed patches by a matrix product. cuDNN would plan the convolution anew for each number of patches."""
    convolution = tower.patch_embed.proj  # Its kernel is as large as a patch.

    def product(patches: Tensor) -> Tensor:
        return linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)

    return forward_replaced(convolution, product)


def qwen_deep_features_by_index(language: torch.nn.Module) -> AbstractContextManager[None]:
    """Qwen3-VL adds a tower's early features to the image tokens. Its own way waits for the device to find them."""

    def add(states: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
        places = torch.nonzero_static(is_image[0], size=len(features))[:, 0]
        return states.index_add(1, places, features[None].to(states.dtype))

    return attribute_replaced(language, "_deepstack_process", add)


@contextmanager
def qwen_with_a_flat_tower(body: Any, language: torch.nn.Module) -> Iterator[None]:
    """Keep the tower's indexes from the language model, whose blocks would be compiled again for a batch without them.

    Also spare the wait to count the image tokens. `Patches.prepare` has failed already if they are wrong.
    """

    def without_indexes(language: torch.nn.Module, positional: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        return positional, {name: value for name, value in named.items() if not name.startswith(("image_", "video_"))}

    def uncounted(input_ids: Tensor, inputs_embeds: Tensor, **features: Tensor) -> Any:
        return type(body).get_placeholder_mask(body, input_ids, inputs_embeds)

    with (
        language.register_forward_pre_hook(without_indexes, with_kwargs=True),
        attribute_replaced(body, "get_placeholder_mask", uncounted),
    ):
        yield

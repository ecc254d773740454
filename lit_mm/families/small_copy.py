"""Try out how a model is fed: a small copy of it with random weights, and what a model makes of each token."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_mm.errors import ConfigError

Values = dict[str, Any]
"""A config, or one of its parts, as `to_dict` gives it."""

_WIDTH, _HEADS, _EXPERTS = 64, 2, 4
"""Every part gets the same width, so that whatever joins two parts still fits."""
_HEAD_WIDTH = _WIDTH // _HEADS
_MOST_WEIGHTS = 200_000_000
_SIZES = {
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim)|d_model|projection_dim|output_proj_dims": _WIDTH,
    r"(\w+_)?(attention|key_value)_heads|num_heads|n_heads?|linear_num_(key|value)_heads": _HEADS,
    r"(global_|linear_key_|linear_value_)?head_dim": _HEAD_WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts": _EXPERTS,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk": 2,
    r"n_group|topk_group": 1,
    r"hidden_size_per_layer_input": 8,
}
_FEED_FORWARD = r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_dim|block_ff_dim|mlp_dim"
_DEPTHS = ("num_hidden_layers", "depth", "num_layers")
_ONE_PER_LAYER = r"\w*layer\w*|\w*intermediate_size|activation_sparsity_pattern"
_LAYER_NUMBERS = r"\w+_(indexes|indices|idxs)|(cross_attention|moe|mlp_only)_layers"
_FEATURE_LAYERS = r"vision_feature_layers?"
_ROPE_THETA = 100.0
"""So low that a wrong position shows on every axis of a short sample."""
TOLERANCE = 1e-3
"""Of `gap`. Rounding in float32 stays below a tenth of this."""


def shrunken(config: Any) -> Any:
    """A config with narrow layers, one of each kind. It takes the same tokens and images, so the processor fits."""
    with _or_real_weights(config):
        values = config.to_dict()
        values.pop("quantization_config", None)
        _shrink(values, config)
        return type(config).from_dict(values)


def random_model(config: Any) -> Any:
    """In float32 and evaluation mode, with weights so large that whatever a token sees changes its output."""
    from transformers import AutoModelForImageTextToText

    with _or_real_weights(config), torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            count = AutoModelForImageTextToText.from_config(config).num_parameters()
        if count > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                _draw(weight, module)
    return model.eval()


def _draw(weight: torch.Tensor, owner: torch.nn.Module) -> None:
    if weight.ndim > 1:
        convolves = isinstance(owner, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)
        inputs = weight[0].numel() if convolves else weight.shape[-1]
        weight.normal_(std=inputs**-0.5)
    elif weight.numel() and weight.abs().max() < 0.01:  # A bias, or a gate that starts shut.
        weight.normal_(std=0.2)


@contextmanager
def _or_real_weights(config: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each architecture refuses a size in its own way.
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise ConfigError(
            f"no small copy of this {config.model_type} model can be built: {cause}. "
            "Use the real weights: lit-mm verify MODEL --weights."
        ) from None


def _shrink(values: Values, config: Any) -> None:
    _choose_feature_layers(values)
    _drop_layers(values)
    width = values.get("embed_dim") or values.get("hidden_size") or values.get("d_model")
    _narrow(values, width)
    for own in (values.get("per_layer_config") or {}).values():
        _narrow(own, width)
    has_axes = "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())
    _fit_rotation(values.get("rope_parameters") or {}, values.get("partial_rotary_factor"), has_axes)
    for name, part in values.items():
        if isinstance(part, dict) and name != "per_layer_config" and name.endswith(("_config", "model_args")):
            _shrink(part, getattr(config, name, None))


def _narrow(values: Values, width: int | None) -> None:
    for name, value in values.items():
        if re.fullmatch(_FEED_FORWARD, name) and value and isinstance(width, int):
            # A pixel shuffle can rely on its ratio to the width.
            ratios = [min(4, max(1, size // width)) for size in (value if isinstance(value, list) else [value])]
            values[name] = [_WIDTH * ratio for ratio in ratios] if isinstance(value, list) else _WIDTH * ratios[0]
        elif type(value) is int and value > 0:
            values[name] = next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), value)


def _choose_feature_layers(values: Values) -> None:
    """The tower's last layer stays the last. Any other becomes the last but one."""
    for name, value in values.items():
        if re.fullmatch(_FEATURE_LAYERS, name) and value is not None:
            chosen = [-1 if layer == -1 else -2 for layer in ([value] if isinstance(value, int) else value)]
            values[name] = chosen[0] if isinstance(value, int) else chosen


def _drop_layers(values: Values) -> None:
    """Keep the first layer of each kind, and the last layer."""
    key = next((name for name in _DEPTHS if type(values.get(name)) is int), None)
    if key is None:
        return
    depth = values[key]
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    numbers = {name: value for name, value in lists.items() if re.fullmatch(_LAYER_NUMBERS, name)}
    each = {
        name: value
        for name, value in lists.items()
        if name not in numbers and len(value) == depth and re.fullmatch(_ONE_PER_LAYER, name)
    }
    counted = {
        "first_k_dense_replace": range(values.get("first_k_dense_replace") or 0),
        "num_dense_layers": range(values.get("num_dense_layers") or 0),
        "num_kv_shared_layers": range(depth - (values.get("num_kv_shared_layers") or 0), depth),
    }
    overrides = {int(layer): own for layer, own in (values.get("per_layer_config") or {}).items()}
    kinds = [
        (
            [value[layer] for value in each.values()],
            [layer in group for group in (*numbers.values(), *counted.values())],
            overrides.get(layer),
        )
        for layer in range(depth)
    ]
    kept = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer or layer == depth - 1]
    values[key] = len(kept)
    for name in ("stage_names", "out_features", "out_indices"):
        values.pop(name, None)  # A backbone's config derives them from its depth.
    values |= {name: [value[layer] for layer in kept] for name, value in each.items()}
    values |= {name: [new for new, old in enumerate(kept) if old in group] for name, group in numbers.items()}
    values |= {name: sum(layer in group for layer in kept) for name, group in counted.items() if group}
    if overrides:
        values["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}


def _fit_rotation(rope: Values, rotated_share: float | None, has_axes: bool) -> None:
    """The settings of rotary positions, for the narrower heads. They may differ by the kind of layer."""
    for own in rope.values():
        if isinstance(own, dict):
            _fit_rotation(own, rotated_share, has_axes)
    if "rope_theta" not in rope:
        return
    rope["rope_theta"] = _ROPE_THETA
    frequencies = int(_HEAD_WIDTH * (rope.get("partial_rotary_factor") or rotated_share or 1)) // 2
    if has_axes or "mrope_section" in rope:
        sections = rope.get("mrope_section") or (1, 1, 1)
        scaled = [max(1, section * frequencies // sum(sections)) for section in sections]
        # The rest goes to the axis that stands out, as some models need the other two to be equal.
        scaled[min(range(len(sections)), key=lambda axis: sections.count(sections[axis]))] += frequencies - sum(scaled)
        rope["mrope_section"] = scaled
    rope |= {name: rope[name][:frequencies] for name in ("short_factor", "long_factor") if name in rope}


def gap(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference between two tokens' states, as a share of the size of the second."""
    shares = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
    return float(shares.nan_to_num(nan=torch.inf).max())


def states_of(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """(rows, length, width): what the model's head gets for each token. The logits would be far larger."""
    with torch.no_grad(), recording(model) as recorded:
        model(**{name: value for name, value in inputs.items() if name != "labels"} | {"use_cache": False})
    return recorded[0]


@contextmanager
def recording(model: Any) -> Iterator[list[Tensor]]:
    """The head's input at each call. Meanwhile the model gives the logits of the last token alone."""
    recorded: list[Tensor] = []

    def record(head: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        recorded.append(inputs[0])
        return inputs[0][:, -1:]

    with model.get_output_embeddings().register_forward_pre_hook(record):
        yield recorded

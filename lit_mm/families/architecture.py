"""What a model's config says about how it can be fed."""

from typing import Any

_CROSS_ATTENTION = ("cross_attention_layers", "cross_layer_interval", "add_cross_attention")
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
_RECURRENT = ("rwkv", "xlstm")
"""The recurrent models whose configs list no kinds of layer."""


def why_not_served(config: Any) -> str | None:
    """lit_mm writes one causal sequence, in which tokens stand for the images."""
    parts = [config, *(getattr(config, name, None) for name in ("text_config", "decoder"))]
    if any(getattr(part, "is_encoder_decoder", False) for part in parts):
        return "it is an encoder-decoder model"
    if any(getattr(part, name, None) for part in parts for name in _CROSS_ATTENTION):
        return "it reads images through cross-attention"
    return None


def why_state_leaks(config: Any) -> str | None:
    """Which layers would carry something from one sample of a row into the next, whatever the inputs."""
    text = config.get_text_config()
    layers = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    if others := sorted(set(layers) - _PLAIN_LAYERS):
        return f"its {' and '.join(others)} layers do not start afresh at each sample of a row."
    if text.model_type in _RECURRENT:
        return "its recurrent layers do not start afresh at each sample of a row."
    return None


def why_not_packed(config: Any) -> str | None:
    """Why positions that restart at each sample cannot keep the samples of a row apart."""
    if reason := why_state_leaks(config):
        return reason
    if "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or ()):
        return "its positions have several axes (M-RoPE), which the generic adapter does not build."
    return None

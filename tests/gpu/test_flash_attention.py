from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.utils import is_flash_attn_2_available

from lit_mm.models.recipes import Tiny
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.support import captions, module, rendered


def span_by_span(layer, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **_):
    """What FlashAttention computes, for the CPU: it knows the samples of the one flat row only by their bounds."""
    spans = [slice(*bounds) for bounds in pairwise(cu_seq_lens_q.tolist())]
    assert len(query) == 1 and mask is None and max_length_q == max(span.stop - span.start for span in spans)
    parts = [
        scaled_dot_product_attention(*(x[:, :, span] for x in (query, key, value)), is_causal=True) for span in spans
    ]
    return torch.cat(parts, dim=2).transpose(1, 2), None


def test_packed_samples_get_the_losses_and_gradients_that_they_get_alone(device, tmp_path):
    if device == "cuda" and not is_flash_attn_2_available():
        pytest.skip("FlashAttention is not installed: pip install flash-attn")
    entry = module(train={"a": captions(tmp_path, 4)}).pipeline.entry("a", "train")
    samples, collate = [rendered(entry, number) for number in range(4)], entry.producer.collator
    torch.manual_seed(0)
    model = Tiny(width=128).build().to(device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def results(batch):
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            losses, _ = SampleLosses(model)(model, batch.to(device))
        return losses.detach(), torch.cat([part.flatten() for part in torch.autograd.grad(losses.sum(), weights)])

    alone = results(collate([[sample] for sample in samples]))
    if device == "cuda":
        model.set_attn_implementation({"text_config": "flash_attention_2"})
    else:
        AttentionInterface.register("flash_span_by_span", span_by_span)
        model.config.text_config._attn_implementation = "flash_span_by_span"
    assert "flash" in model.config.text_config._attn_implementation
    packed = results(collate([samples[:3], samples[3:]], packed=True))
    for ours, expected in zip(packed, alone, strict=True):
        assert (ours - expected).norm() < (1e-2 if device == "cuda" else 1e-5) * expected.norm()

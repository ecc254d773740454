"""PaliGemma 1 and 2: images and question are a prefix whose tokens all see each other, and the rest is causal."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import ModelInputs, TokenRows
from lit_mm.families.gemma3 import MaskedLayout, Stretched
from lit_mm.families.processors import layout_values
from lit_mm.text.masking import ImageText
from lit_mm.vision.geometry import Tiling

# A chat that ends in a question is on its way to the processor of an export, which adds the first BOS and the last
# newline itself.
_TEMPLATE = (
    "{% macro words(content) %}{% if content is string %}{{ content | trim }}{% else %}"
    "{{ content | selectattr('type', 'eq', 'text') | map(attribute='text') | map('trim') | select | join(' ') }}"
    "{% endif %}{% endmacro %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>' }}{% endfor %}"
    "{{ ('' if loop.first and messages[-1].role == 'user' else bos_token) + words(m.content) }}"
    "{% elif m.role == 'assistant' %}{{ '\n' + words(m.content) + eos_token }}"
    "{% else %}{{ raise_exception('PaliGemma takes only questions and answers.') }}{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class _Prefixed(MaskedLayout):
    bos_id: int
    newline_id: int

    def _types(self, prompt: torch.Tensor) -> torch.Tensor:
        """The whole prompt is the prefix, unless it holds earlier rounds. Then that ends with the first line."""
        newlines = (prompt == self.newline_id).long()
        has_rounds = (prompt == self.bos_id).sum(dim=-1, keepdim=True) > 1
        return (has_rounds & (newlines.cumsum(dim=-1) > newlines)).long()

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        """A batch with a loss inside a prefix gets no types. It can still be looked at, and generated from."""
        types = torch.ones_like(rows.input_ids)  # The padding is causal, and so is a stand-in image in it.
        for row, ids, lengths, prompts in zip(types, rows.input_ids, rows.lengths, rows.prompt_len, strict=True):
            for start, prompt in zip(accumulate(lengths, initial=0), prompts, strict=False):
                row[start : start + prompt] = self._types(ids[start : start + prompt])
        loss_in_prefix = rows.labels is not None and ((rows.labels >= 0) & (types == 0)).any()
        return {} if loss_in_prefix else {"token_type_ids": types}

    def text_inputs(self, rows: TokenRows) -> ModelInputs:
        """A token's type is 0 in a prefix, and 1 where attention is causal."""
        inputs = super().text_inputs(rows)
        if rows.packed_positions is not None:
            inputs["position_ids"] = rows.packed_positions + 1  # The model counts from 1.
        if rows.labels is None:
            return {**inputs, "token_type_ids": self._types(rows.input_ids)}
        if "token_type_ids" not in rows.prepared:
            raise ConfigError(
                "an earlier answer carries a loss, and PaliGemma would see it while predicting it. "
                "Remove `template`, or give the chat task supervise=last."
            )
        return {**inputs, "token_type_ids": rows.prepared["token_type_ids"]}


class PaliGemma(Stretched):
    name = "paligemma"
    model_types = ("paligemma",)
    packs_with = ("gemma", "gemma2")
    processors = ("PaliGemmaProcessor",)
    codec = "bins"

    def __init__(self, processor: Any, config: Any = None) -> None:
        super().__init__(processor, config)
        if processor.chat_template not in (None, _TEMPLATE):
            warn("the processor's chat template is not used, as PaliGemma has a fixed form. Set `template` to use one.")
        self.template = _TEMPLATE
        newline = self.tokenizer.encode("\n", add_special_tokens=False)[-1]
        self.layout = _Prefixed(*layout_values(self._images), processor.tokenizer.bos_token_id, newline)

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self.processor.image_seq_length,))

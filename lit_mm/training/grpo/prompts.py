"""The mix of the train entries as chats that a processor takes, each as its entry's evaluation would ask it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from jinja2 import TemplateError

from lit_mm.batches.producer import AnyBatch
from lit_mm.errors import BadSample
from lit_mm.pipeline.counts import SampleCounts
from lit_mm.pipeline.worker_batches import TrainingStream
from lit_mm.results import Skipped, Target
from lit_mm.text.masking import Text

_MOST_EPOCHS = 100
_OTHER_TOKENS = (
    "the model's processor makes other tokens of its prompt than evaluation does. That comes of text that spells a "
    "special token, of tools, of turns that its chat template refuses or writes otherwise, of crops or several images "
    "unless max_tiles=1, of a `max_tiles` that it cannot keep to, and of entries that differ in that or in `template`."
)


@dataclass(frozen=True)
class Row:
    """The columns of the dataset. TRL reads the first two, and hands the third to the rewards."""

    prompt: list[dict[str, Any]]
    images: list[Any]
    target: Target


@dataclass
class Prompts:
    """The transform of a dataset of positions in the stream. A bad sample gives way to another, as in training."""

    stream: TrainingStream
    processor: Any
    counts: SampleCounts
    _latest: dict[int, Row] = field(default_factory=dict)
    """TRL asks for a row once for each of its answers, one after the other."""

    def __len__(self) -> int:
        """An epoch, or under weights as many positions as it takes to come to each sample."""
        mix, epoch = self.stream.mix, self.stream.samples_per_epoch
        needed = (-(-size * sum(mix.quotas) // quota) for size, quota in zip(mix.sizes, mix.quotas, strict=True))
        return min(max(epoch, *needed), _MOST_EPOCHS * epoch)

    def __call__(self, batch: Mapping[str, Sequence[int]]) -> dict[str, list[Any]]:
        rows = [vars(self.row(position)) for position in batch["position"]]
        return {column: [row[column] for row in rows] for column in Row.__annotations__}

    def row(self, position: int) -> Row:
        if position not in self._latest:
            self._latest = {position: self._first_good_row(position)}
        return self._latest[position]

    def _first_good_row(self, position: int) -> Row:
        sample = self.stream.plan(position)
        while True:
            try:
                row = self._row_of(sample.entry.producer, sample.plan)
            except BadSample as error:
                skipped = (*sample.skipped, Skipped(sample.key, str(error)))
                sample = self.stream.plan(position, sample.attempt + 1, skipped)
            else:
                drawn = AnyBatch()
                drawn.keys, drawn.skipped = [[sample.key]], sample.skipped
                self.counts.add(drawn, folder=None)
                return row

    def _row_of(self, producer: Any, planned: Any) -> Row:
        encoder, plan = producer.encoder, planned.plan
        *asked, _ = encoder.said(plan.turns, plan.pictures)
        prompt = [{"role": turn.role, "content": list(_content(turn.content))} for turn in asked]
        images = list(map(encoder.for_processor, plan.pictures))
        if not np.array_equal(self._tokens(prompt, images), plan.tokens.ids[: plan.tokens.answer_start]):
            raise BadSample(_OTHER_TOKENS)
        return Row(prompt, images, producer.target(planned))

    def _tokens(self, prompt: list[dict[str, Any]], images: list[Any]) -> list[int]:
        """As TRL makes them. Empty where the processor refuses the prompt, as for an image token in its text."""
        from trl.data_utils import prepare_multimodal_messages

        chat = prepare_multimodal_messages(prompt, images=images)
        try:
            made = self.processor.apply_chat_template(
                [chat], add_generation_prompt=True, tokenize=True, return_dict=True
            )
        except (ValueError, IndexError, StopIteration, TemplateError):
            return []
        return list(made["input_ids"][0])


def _content(pieces: Sequence[Any]) -> Iterator[dict[str, str]]:
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, Text)):
        if is_text:
            yield {"type": "text", "text": "".join(piece.text for piece in run)}
        else:
            yield from ({"type": "image"} for _ in run)

"""How many rows of an evaluation entry a GPU takes at once. A new token costs about the same for 4 rows as for 64."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_mm.errors import BadSample, warn
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.pipeline.worker_batches import Batching, evaluation_batch
from lit_mm.runtime.ranks import largest, world_size
from lit_mm.runtime.transformers_private import attention_of
from lit_mm.training.evaluation.outcomes import Outcome

_MOST_ROWS = 256
_MOST_ROWS_FOR_LOSSES = 32
"""Without generation, so many keep a GPU busy."""
_MOST_PIXEL_BYTES = 512 << 20
"""Of one batch, which passes through shared and pinned memory."""
_TOWER_BYTES_PER_PIXEL = 200
_COPIES_OF_LOGITS = 6
_PROBED_SAMPLES = 64


@dataclass(frozen=True)
class Row:
    """The size of an entry's largest samples."""

    tokens: int
    pixels: int
    new_tokens: int
    """0 if the entry needs only its loss."""
    beams: int = 1

    @classmethod
    def of(cls, entry: OpenEntry, generates: bool) -> "Row":
        """From the plans of samples all over the entry. No pixel is read."""
        dataset, producer, tokens, pixels = entry.visited, entry.producer, 1, 0
        for number in range(0, len(dataset), max(1, len(dataset) // _PROBED_SAMPLES)):
            with suppress(BadSample):
                plan = producer.plan(dataset.visit(number))
                tokens, pixels = max(tokens, producer.cost(plan).tokens), max(pixels, producer.pixels(plan))
        if producer.setup.pad_to == "max_length":
            tokens = producer.setup.max_length
        beams: Any = entry.dataset.config.generation.get("num_beams", 1)
        return cls(tokens, pixels, entry.max_new_tokens, beams) if generates else cls(tokens, pixels, 0)

    def device_bytes(self, model: Any) -> int:
        """An estimate of its peak. The tower has finished before the language model starts, so the larger counts."""
        config, float32 = model.config.get_text_config(), torch.float32.itemsize
        width, heads = getattr(config, "hidden_size", 4096), getattr(config, "num_attention_heads", 32)

        def setting(name: str, default: int) -> int:
            """Some configs lack one, or have a value for each layer."""
            value = getattr(config, name, None) or default
            return value if isinstance(value, int) else max(value)

        keys_per_layer = setting("num_key_value_heads", heads) * setting("head_dim", width // heads)
        cache_per_token = 2 * setting("num_hidden_layers", 32) * keys_per_layer * model.dtype.itemsize
        cache = cache_per_token * (self.tokens + self.new_tokens) if self.new_tokens else 0
        activations = self.tokens * (3 * setting("intermediate_size", 4 * width) + 8 * width) * float32
        is_eager = attention_of(config) == "eager"
        attention = self.tokens**2 * (2 * heads if is_eager else 1) * float32  # Its scores, or only its mask.
        logits = _COPIES_OF_LOGITS * setting("vocab_size", 1) * float32
        return max(self.pixels * _TOWER_BYTES_PER_PIXEL, self.beams * (cache + activations + attention + logits))

    def batching(self, model: Any, free_bytes: int, least: int, samples_per_rank: int) -> Batching:
        """The largest power of two that fits in half of `free_bytes`, so that a little more or less changes nothing."""
        pixel_bytes = 3 * self.pixels
        fitting = min(
            free_bytes // 2 // self.device_bytes(model),
            _MOST_PIXEL_BYTES // max(1, pixel_bytes),
            _MOST_ROWS if self.new_tokens else _MOST_ROWS_FOR_LOSSES,
        )
        power_of_two = 2 ** math.floor(math.log2(max(1, fitting)))
        return Batching(max(least, min(power_of_two, samples_per_rank)), pixel_bytes)


def sized_to_the_device(
    model: Any, entry: OpenEntry, generates: bool, options: Options, trainer: Trainer, training_bytes: int
) -> Batching:
    """The batches that fit on the device with the least free memory. All ranks must call this together."""
    # A fit asks before its first step, when gradients and the optimizer's state are still to come.
    fitting = trainer.state.fn == "fit"
    needed = training_bytes if fitting else 0
    if options.eval_batch_size or (free := free_bytes(trainer.strategy.root_device, needed)) is None:
        return Batching(options.eval_rows)
    free //= 2 if fitting else 1  # CUDA graphs may yet take much of it.
    least_free, samples_per_rank = -largest(-free), math.ceil(len(entry.visited) / trainer.world_size)
    return Row.of(entry, generates).batching(model, least_free, options.batch_size, samples_per_rank)


def free_bytes(device: torch.device, needed_in_all: int) -> int | None:
    """What a GPU has left once this process holds `needed_in_all` bytes on it. None for any other device."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()  # Blocks that torch holds unused would else not count as free.
    still_to_come = max(0, needed_in_all - torch.cuda.memory_allocated(device))
    return max(0, torch.cuda.mem_get_info(device)[0] - still_to_come)


def halving(
    outcomes_of: Callable[[Any], list[Outcome]], batch: Any, entry: OpenEntry, least_rows: float, device: torch.device
) -> list[Outcome]:
    """`outcomes_of(batch)`. One of more than `least_rows` that runs out of memory is made again, as two halves."""
    numbers = batch.numbers
    try:
        return outcomes_of(batch)
    except torch.OutOfMemoryError:
        if len(numbers) <= least_rows:
            raise
    # Outside the handler, whose traceback holds the tensors of the failed attempt.
    label = entry.dataset.label
    warn(f"{label}: a batch ran out of memory, and is scored in halves. data.eval_batch_size sets its rows.")
    outcomes = []
    for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
        smaller = evaluation_batch(entry, half, world_size()).to(device)
        outcomes += halving(outcomes_of, smaller, entry, least_rows, device)
    return outcomes

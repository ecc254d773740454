"""The memory of the loss of 8,192 supervised tokens over a vocabulary of 150,000, forwards and backwards.

The model is Gemma 2's, which soft-caps its logits, without any layer, so all that is measured is the loss's. Its head
trains. Each case runs in a new process, and its figure is the peak resident memory over that before the pass, less the
head's gradient. Linux only.
"""

import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import transformers

from lit_mm.batches.batch import Collator, Encoded
from lit_mm.families.spec import tiny_spec
from lit_mm.text.masking import Tokens
from lit_mm.training.losses.sample_losses import SampleLosses

TOKENS, VOCABULARY, WIDTH, ROW = 8192, 150_000, 1024, 256
PLAIN_TOKENS = 1024
"""The model's own loss would not fit with more."""


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_of(work: Callable[[], object]) -> int:
    """In bytes, above what the process holds now."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def measure(tokens: int, width: int, plain: bool) -> int:
    config = transformers.Gemma2Config(
        vocab_size=VOCABULARY, hidden_size=width, num_hidden_layers=0, tie_word_embeddings=False
    )
    model = transformers.Gemma2ForCausalLM(config)
    model.model.requires_grad_(False).norm.requires_grad_(True)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(tokens // ROW, ROW + 1))
    rows = [[Encoded("text/", "chat", Tokens(row, np.arange(ROW + 1) > 0, 1))] for row in ids]
    batch = Collator(tiny_spec(), pad_id=0, image_id=-1, multiple=1, least=0)(rows)
    assert batch.loss_terms() == tokens

    def step() -> None:
        loss = model(**batch.model_inputs(), use_cache=False).loss if plain else SampleLosses(model)(model, batch)[0]
        loss.sum().backward()

    return peak_of(step) - model.lm_head.weight.grad.nbytes


def main(data: Path | None = None, scratch: Path | None = None, width: int = WIDTH) -> None:
    for name, tokens, plain in (("the model's own loss", PLAIN_TOKENS, True), ("lit_mm", TOKENS, False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(measure, tokens, width, plain).result()
        print(f"{name}, {tokens:,} tokens of width {width:,}: {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main(width=int(sys.argv[1]) if sys.argv[1:] else WIDTH)

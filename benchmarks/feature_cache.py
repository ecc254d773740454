"""A LoRA step of the pretrained SmolVLM on COCO captions, without the feature cache, with it cold and with it warm.

A step goes forwards, backwards and through AdamW. The projector trains too, as under `model=smolvlm`. The times are the
CPU time of one thread. The warm step reads files that the system still holds in memory.
"""

import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from benchmarks.running import SMOLVLM, batches
from lit_mm.batches.batch import Batch
from lit_mm.families.family import Family
from lit_mm.models.feature_cache import FeatureCache
from lit_mm.models.recipes import Pretrained
from lit_mm.models.tuning import Tuning
from lit_mm.training.losses.sample_losses import SampleLosses

ROUNDS, ROWS = 3, 2
PROMPT = (
    "Look at this photograph, and describe in one plain sentence what it shows, naming the people and the things in it."
)


def main(data: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    tuning = Tuning(lora_rank=16, freeze=["vision"])
    model = tuning.apply(Pretrained(SMOLVLM).build())
    # At a rate of 0 a step costs the same, and the losses of a batch can be compared.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0, fused=True)
    cache = FeatureCache(model, Family.weight_parts, gigabytes=1)
    entry = {
        "path": data / "coco/annotations/captions_train2017.json",
        "task": {"name": "caption", "prompts": [PROMPT]},
    }
    stream = batches(processor=SMOLVLM, train={"coco": entry}, batch_size=ROWS, max_tiles=1, num_workers=0)

    def step(batch: Batch, cached: AbstractContextManager[None]) -> tuple[float, float]:
        start = time.process_time()
        with cached:
            losses, tokens = SampleLosses(model)(model, batch)
        loss = losses.sum() / tokens.sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start, loss.item()

    batch = next(stream)
    step(batch, cache.in_use())  # It fills the cache, hashes the weights, and makes the optimizer's state.
    tokens = statistics.mean(length for row in batch.lengths for length in row)
    size = statistics.mean(file.stat().st_size for file in cache.store.folder.iterdir())
    print(f"{ROWS} samples a step, of one tile and {tokens:.0f} tokens; {size / 1e6:.1f} MB a tile", flush=True)
    plain, warm = [], []
    for _ in range(ROUNDS):
        (without, loss), (within, cached_loss) = step(batch, nullcontext()), step(batch, cache.in_use())
        print(f"no cache {without:.2f} s, loss {loss:.6f}; warm {within:.2f} s, loss {cached_loss:.6f}", flush=True)
        plain.append(without)
        warm.append(within)
    assert (cache.store.made, cache.store.read) == (ROWS, ROUNDS * ROWS)
    print(f"by the medians, warm is {statistics.median(plain) / statistics.median(warm):.2f} times as fast", flush=True)
    print(f"cold, on another batch: {step(next(stream), cache.in_use())[0]:.2f} s")

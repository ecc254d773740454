"""What the processor's own resizing, which evaluation uses, costs a worker for each SmolVLM sample."""

import contextlib
import io
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.running import SMOLVLM, medians
from lit_mm import Pipeline

DATASETS = {"photos": "coco/annotations/captions_val2017.json", "receipts": "sroie"}
SAMPLES = 8


def milliseconds(pipeline: Pipeline) -> float:
    """Of CPU time, for a sample."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        count = sum(len(batch.targets) for batch in pipeline.eval_loaders("test")["a"])
    return 1000 * (time.process_time() - start) / count


def main(data: Path, scratch: Path) -> None:
    from transformers import AutoProcessor

    torch.set_num_threads(1)
    shared = {"processor": AutoProcessor.from_pretrained(SMOLVLM), "num_workers": 0}
    for name, path in DATASETS.items():
        for cap in (1, 4, None):
            made = partial(Pipeline, test={"a": {"path": data / path, "limit": SAMPLES}}, max_tiles=cap, **shared)
            found = medians({exact: partial(milliseconds, made(exact_pixels=exact)) for exact in (False, True)}, 3)
            print(f"{name}, max_tiles={cap}: {found[False]:.1f} ms in one step, {found[True]:.1f} ms by the processor")

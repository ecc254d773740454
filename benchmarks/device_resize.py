"""What `resize_on_device` takes off a worker at SmolVLM's default tiling, and what it adds where the batch lands."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import simplejpeg
import torch
from torch.utils.data import IterableDataset
from transformers import AutoProcessor

from benchmarks.running import SMOLVLM, batches, medians
from lit_mm.batches.batch import Batch
from lit_mm.families.family import joined
from lit_mm.pipeline.workers import Workers
from lit_mm.vision import device_tiles

BATCH_SIZE = 8
BATCHES = 19
"""In a turn: three passes over the 50 images."""
BARE = "a bare decode and hand-over"


class Decodes(IterableDataset[torch.Tensor]):
    """Reads and decodes the files, and copies their pixels to a buffer as a batch's are."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    def __iter__(self) -> Iterator[torch.Tensor]:
        files = cycle(self.files)
        while True:
            yield joined([simplejpeg.decode_jpeg(file.read_bytes()) for file in islice(files, BATCH_SIZE)])


def worker_timer(start: Callable[[], Iterator[Any]]) -> Callable[[], float]:
    """Starts a loader with one worker. Each call then gives that worker's CPU milliseconds per sample."""
    others, loader = set(psutil.Process().children()), start()
    for _ in range(6):  # Until it has its buffers.
        next(loader)
    (worker,) = set(psutil.Process().children()) - others

    def seconds_at_rest() -> float:
        """A worker rests once it is a fixed number of batches ahead."""
        earlier, now = None, sum(worker.cpu_times()[:2])
        while now != earlier or worker.status() == psutil.STATUS_RUNNING:
            time.sleep(0.1)
            earlier, now = now, sum(worker.cpu_times()[:2])
        return float(now)

    def milliseconds() -> float:
        before = seconds_at_rest()
        for _ in range(BATCHES):
            next(loader)
        return 1000 * (seconds_at_rest() - before) / (BATCHES * BATCH_SIZE)

    return milliseconds


def making(batch: Batch, device: str) -> float:
    """Milliseconds per sample to make the tiles of a batch that is on the device: CPU time, or on a GPU the clock's."""
    clock, finish = (time.perf_counter, torch.cuda.synchronize) if device == "cuda" else (time.process_time, int)
    moved = batch.to(device)
    finish()
    start = clock()
    assert moved.images is not None
    finish()
    return 1000 * (clock() - start) / BATCH_SIZE


def main(data: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    entry = {"path": data / "coco/annotations/captions_train2017.json"}
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    ours = partial(batches, train={"e": entry}, processor=processor, batch_size=BATCH_SIZE, pin_memory=False)
    starts: dict[str, Callable[[], Iterator[Any]]] = {
        BARE: partial(Workers(1).run, Decodes(sorted((data / "coco/train2017").iterdir()))),
        "resizing on the device": partial(ours, num_workers=1, resize_on_device=True),
        "resizing in the worker": partial(ours, num_workers=1),
    }
    found = medians({name: worker_timer(start) for name, start in starts.items()}, rounds=3)
    for name, value in found.items():
        print(f"The worker's CPU ms per sample, {name}: {value:.2f} ({value / found[BARE]:.2f}×)")

    batch = next(ours(num_workers=0, resize_on_device=True))
    sent, made = (size / BATCH_SIZE / 1e6 for size in (batch.sources.nbytes, batch.to("cpu").images.nbytes))
    print(f"MB per sample in one batch: {sent:.2f} of sources, for {made:.2f} of tiles")
    devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
    for device, value in medians({device: partial(making, batch, device) for device in devices}, rounds=3).items():
        print(f"The device's ms per sample, {device}: {value:.2f}")
    with patch.object(device_tiles, "BYTE_KERNELS", ()):
        print(f"The device's ms per sample, cpu in float32 as on a GPU: {making(batch, 'cpu'):.2f}")

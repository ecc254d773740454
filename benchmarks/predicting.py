"""Time and peak memory of `lit-mm predict` as a folder grows, with the tiny model. It needs no data. Linux only."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

COUNTS = 10_000, 100_000
_SETTINGS = "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "data.num_workers=0"


def _measured(*words: object) -> tuple[float, float, float]:
    """The seconds, the CPU seconds and the peak GB of `lit-mm WORDS`."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "lit_mm", *map(str, words), *_SETTINGS], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main(data: Path, scratch: Path) -> None:
    _measured("train", f"run_dir={scratch}/run", "trainer.max_steps=100", "trainer.limit_test_batches=1")
    rng, photos = np.random.default_rng(0), scratch / "photos"
    photos.mkdir()
    for count in COUNTS:
        for number in range(len(os.listdir(photos)), count):
            Image.fromarray(rng.integers(256, size=(48, 48, 3), dtype=np.uint8)).save(photos / f"{number}.jpg")
        asked = "--prompt", "How many shapes are there?", "data.max_new_tokens=4", "data.eval_batch_size=64"
        seconds, cpu, peak = _measured("predict", scratch / "run", photos, "--out", scratch / f"{count}.xlsx", *asked)
        print(f"{count:>7,} images: {seconds:.0f} s, {cpu:.0f} s of CPU, {peak:.2f} GB", flush=True)

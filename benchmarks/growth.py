"""From 100,000 to 1,000,000 LLaVA records: the index, the first batch, a late resume, a worker's time and memory."""

import contextlib
import io
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from benchmarks.running import batches, medians
from lit_mm import MultimodalDataModule

SIZES = 100_000, 1_000_000
INDEX = """
import os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # On one core, so that this process does all the work.
from lit_mm.sources.opening import Source, open_source
open_source(Source(sys.argv[1]))
peak = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
print(f"{time.process_time():.1f} s with a peak of {int(peak) >> 10} MiB")
"""


def write_records(path: Path, count: int) -> None:
    with open(path, "w") as file:
        for n in range(count):
            turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "a box " * (n % 40 + 1)}]
            file.write(("," if n else "[") + json.dumps({"id": n, "image": "a.jpg", "conversations": turns}))
        file.write("]")


def late_state(options: dict[str, Any], size: int) -> dict[str, Any]:
    """The state that consuming 99% of the epoch would give, made by moving the cursors."""
    data = MultimodalDataModule(**options)
    with contextlib.redirect_stdout(io.StringIO()):
        next(iter(data.train_dataloader()))
    state = data.state_dict()
    stream, jump = state["stream"], int(0.99 * size / state["stream"]["global_batch"])
    stream["batches"] += int(0.99 * stream["steps_per_epoch"])
    stream["cursors"] = {lane: [number + jump for number in cursor] for lane, cursor in stream["cursors"].items()}
    return state


def seconds(action: Any) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def drain(loader: Iterator[Any]) -> None:
    for _ in islice(loader, 128):
        pass


def main(data: Path, scratch: Path) -> None:
    Image.new("RGB", (64, 64)).save(scratch / "a.jpg")
    options, loaders, workers = {}, {}, {}
    for size in SIZES:
        write_records(path := scratch / f"{size}.json", size)
        built = subprocess.run(
            [sys.executable, "-c", INDEX, path], check=True, capture_output=True, text=True
        ).stdout.strip()
        options[size] = {"train": {"chats": {"path": path}}, "processor": "tiny", "num_workers": 0, "batch_size": 8}
        first = medians({"first": partial(seconds, partial(batches, **options[size]))}, 3)["first"]
        stored = max(file.stat().st_size for file in scratch.rglob("*.arrow")) / size
        print(
            f"{size:,} records: index in {built}, {stored:.0f} bytes a record; set-up to first batch {first:.2f} s",
            flush=True,
        )
    for size in SIZES:
        before = set(psutil.Process().children())
        loaders[size] = batches(**{**options[size], "num_workers": 1})
        (workers[size],) = set(psutil.Process().children()) - before
    times = medians({size: partial(seconds, partial(drain, loader)) for size, loader in loaders.items()})
    for size, worker in workers.items():
        # Pages of the mapped index are the system's to share and to drop, so only anonymous ones count.
        private = sum(area.private_dirty for area in worker.memory_maps() if not area.path.endswith(".arrow"))
        print(
            f"{size:,} records: {times[size] / 1.024:.3f} ms per sample, worker's private memory "
            f"{private / 2**20:.1f} MiB"
        )
    for packing in (False, True):
        own = {**options[SIZES[-1]], "packing": packing}
        states = {"start": None, "late": late_state(own, SIZES[-1])}
        found = medians({name: partial(seconds, partial(batches, state, **own)) for name, state in states.items()})
        print(
            f"packing={packing}: first batch {found['start']:.2f} s; resumed at 99% of the epoch {found['late']:.2f} s"
        )

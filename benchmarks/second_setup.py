"""The second set-up of unchanged data, in a new process, beside one `stat` of every file."""

import contextlib
import io
import os
import tarfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from PIL import Image

from benchmarks.running import medians
from lit_mm import MultimodalDataModule

FILES, SHARDS, SAMPLES_PER_SHARD, ROUNDS = 100_000, 200, 50, 5
_MOST_LINKS = 10_000
_VOC = (
    "<annotation><size><width>64</width><height>48</height></size><object><name>cat</name>"
    "<bndbox><xmin>9</xmin><ymin>9</ymin><xmax>40</xmax><ymax>30</ymax></bndbox></object></annotation>"
)


def _jpeg() -> bytes:
    Image.new("RGB", (64, 48), "teal").save(saved := io.BytesIO(), "JPEG")
    return saved.getvalue()


def _copies(folder: Path, suffix: str, content: bytes, count: int) -> None:
    """Hard links, of which a file can have only so many."""
    folder.mkdir(parents=True)
    for number in range(count):
        file = f"{folder}/{number:06d}{suffix}"
        if number % _MOST_LINKS:
            os.link(f"{folder}/{number - 1:06d}{suffix}", file)
        else:
            Path(file).write_bytes(content)


def yolo(folder: Path, files: int) -> None:
    _copies(folder / "images/train", ".jpg", _jpeg(), files // 2)
    _copies(folder / "labels/train", ".txt", b"0 0.5 0.5 0.4 0.4\n", files // 2)
    (folder / "data.yaml").write_text("train: images/train\nnames: [cat]\n")


def voc(folder: Path, files: int) -> None:
    _copies(folder / "JPEGImages", ".jpg", _jpeg(), files // 2)
    _copies(folder / "Annotations", ".xml", _VOC.encode(), files // 2)


def shards(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    members = {"jpg": _jpeg(), "txt": b"A teal wall."}
    for shard in range(count):
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as archive:
            for number in range(SAMPLES_PER_SHARD):
                for ending, content in members.items():
                    header = tarfile.TarInfo(f"{shard:05d}{number:04d}.{ending}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))


def set_up(path: str) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        MultimodalDataModule(train={"data": path}, processor="tiny", num_workers=0).setup("fit")
    return time.perf_counter() - start


def stat_all(path: str) -> float:
    files = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    start = time.perf_counter()
    for file in files:
        os.stat(file)
    return time.perf_counter() - start


def _in_new_process(measure: Callable[[str], float], path: str) -> float:
    """A fork of this process, which has imported lit_mm but has set nothing up."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(measure, path).result()


def _report(name: str, folder: Path, pattern: str = "") -> None:
    path = str(folder / pattern)
    first = _in_new_process(set_up, path)
    measures = {
        "second": partial(_in_new_process, set_up, path),
        "stat": partial(_in_new_process, stat_all, str(folder)),
    }
    second, stat = medians(measures, ROUNDS).values()
    ratio = "" if pattern else f", {second / stat:.2f}× one stat of every file ({stat:.2f} s)"
    print(f"{name}: first set-up {first:.1f} s, second {second:.2f} s{ratio}", flush=True)


def main(data: Path, scratch: Path) -> None:
    shards(scratch / "shards", SHARDS)
    _report(f"{SHARDS} tar shards", scratch / "shards", "*.tar")
    for name, write in (("YOLO", yolo), ("VOC", voc)):
        write(scratch / name, FILES)
        _report(f"{FILES:,} {name} files", scratch / name)

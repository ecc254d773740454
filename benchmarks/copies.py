"""The search for near copies: what it finds, what an image costs, and how it grows. Times are CPU time."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lit_mm.fewshot.copies import find_near_copies
from lit_mm.fewshot.likeness import close_pairs
from lit_mm.fewshot.pools import Pool
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source

LINKED = 5_000
PLANTED, CHANGED_BITS = 1_000, 16


def pools(folder: Path) -> list[Pool]:
    index = open_source(Source(str(folder)), "imagefolder")[2]
    return [Pool(folder.name, index, np.arange(len(index)))]


def linked(folder: Path, files: list[Path]) -> list[Pool]:
    folder.mkdir()
    for number, file in enumerate(files):
        (folder / f"{number}{file.suffix}").symlink_to(file)
    return pools(folder)


def recall(name: str, files: list[Path], scratch: Path) -> None:
    (folder := scratch / f"{name} copies").mkdir()
    for number, file in enumerate(files):
        image = Image.open(file).convert("RGB")
        ImageOps.mirror(image.resize((image.width // 2, image.height // 2))).save(folder / f"{number}.jpg", quality=60)
    pairs = find_near_copies(pools(folder), linked(scratch / name, files)).pairs
    right = Counter(Path(str(copy)).stem == Path(str(original)).stem for copy, original in pairs)
    print(
        f"{name}, halved, mirrored and at quality 60: {right[True]} of {len(files)} found; {right[False]} other pairs"
    )


def cost(data: Path, scratch: Path) -> None:
    files = sorted((data / "coco/train2017").glob("*.jpg"))
    many = linked(scratch / "many", [files[number % len(files)] for number in range(LINKED)])
    testing = pools(data / "coco/val2017")
    for state in ("first", "remembered"):
        start = time.process_time()
        assert not find_near_copies(many, testing).pairs
        print(f"{LINKED:,} COCO images, {state}: {(time.process_time() - start) / LINKED * 1000:.3f} ms an image")


def growth() -> None:
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        ours, theirs = rng.integers(0, 256, (2, count, 32), dtype=np.uint8)
        changed = rng.permuted(np.tile(np.arange(256) < CHANGED_BITS, (PLANTED, 1)), axis=1)
        ours[:PLANTED] = theirs[:PLANTED] ^ np.packbits(changed, axis=1)
        start = time.process_time()
        pairs = close_pairs(ours, theirs)
        print(
            f"{count:,} random hashes a side: {time.process_time() - start:.2f} s; "
            f"{(pairs[:, 0] == pairs[:, 1]).sum()} of {PLANTED} pairs that differ in {CHANGED_BITS} bits"
        )


def main(data: Path, scratch: Path) -> None:
    for name, pattern in (("coco", "coco/*2017/*.jpg"), ("bccd", "bccd/JPEGImages/*"), ("sroie", "sroie/img/*")):
        recall(name, sorted(data.glob(pattern)), scratch)
    cost(data, scratch)
    growth()

"""The time of one `layout` scene, as its boxes grow from 200 to 2,000. Linear growth is 10 times.

Each dataset has 8 photos of 640 × 480 with so many seeded boxes each, in 5 categories. The scene is the first of a new
pipeline with an empty cache and no workers, so it includes reading the references' samples and making every crop.
"""

import contextlib
import io
import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.running import medians
from lit_mm import Pipeline

COUNTS, IMAGES, CATEGORIES, SIZE = (200, 2000), 8, 5, (640, 480)


def write_dataset(photos: list[Path], folder: Path, count: int) -> Path:
    rng, images, annotations = np.random.default_rng(0), [], []
    folder.mkdir()
    for number, photo in enumerate(photos):
        Image.open(photo).convert("RGB").resize(SIZE).save(folder / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": SIZE[0], "height": SIZE[1]})
        for at, box in enumerate(rng.integers((0, 0, 10, 10), (600, 440, 40, 40), (count, 4)).tolist()):
            annotations.append(
                {"id": len(annotations), "image_id": number, "category_id": at % CATEGORIES, "bbox": box}
            )
    categories = [{"id": number, "name": f"kind {number}"} for number in range(CATEGORIES)]
    file = folder / "instances.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def first_scene(file: Path, count: int) -> float:
    """CPU seconds."""
    shutil.rmtree(Path(os.environ["LIT_MM_CACHE"]) / "crops", ignore_errors=True)
    entry = {"path": file, "task": {"name": "layout", "instance_size": 64}, "augment": "identity"}
    with contextlib.redirect_stdout(io.StringIO()):
        loader = Pipeline(train={"boxes": entry}, batch_size=1, num_workers=0).train_loader()
        started = time.process_time()
        batch = loader.next_batch()
    seconds = time.process_time() - started
    assert int(batch.valid.sum()) == count
    return seconds


def main(data: Path, scratch: Path) -> None:
    photos = sorted((data / "coco").rglob("*.jpg"))[:IMAGES]
    files = {count: write_dataset(photos, scratch / str(count), count) for count in COUNTS}
    seconds = medians({count: partial(first_scene, file, count) for count, file in files.items()}, rounds=3)
    for count in COUNTS:
        print(f"{count:,} boxes: {seconds[count]:.2f} s, {1000 * seconds[count] / count:.2f} ms a box")
    print(f"{COUNTS[1] // COUNTS[0]} times the boxes take {seconds[COUNTS[1]] / seconds[COUNTS[0]]:.1f} times as long")

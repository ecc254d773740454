"""Samples per second through a whole loader with one worker, for lit_mm and its peers on the same files."""

import csv
import importlib.util
import time
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoProcessor

from benchmarks import peers
from benchmarks.running import SMOLVLM, batches, medians
from lit_mm import ModelSpec
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source


def rate(loader: Iterator[Any]) -> float:
    for _ in range(3):  # What the worker made while the others were timed does not count.
        next(loader)
    start, count = time.perf_counter(), 0
    while count < 2 or time.perf_counter() - start < 1.5:
        next(loader)
        count += 1
    found = count * peers.BATCH_SIZE / (time.perf_counter() - start)
    time.sleep(min(2.5 * peers.BATCH_SIZE / found, 5))  # Let it fill its queue, so that it rests during the next turn.
    return found


def compare(work: str, loaders: Mapping[str, Iterator[Any]]) -> None:
    rates = medians({name: partial(rate, loader) for name, loader in loaders.items()}, rounds=3)
    others = (
        f"{name} {value:.1f} ({rates['lit_mm'] / value:.2f}×)" for name, value in rates.items() if name != "lit_mm"
    )
    print(f"{work}: lit_mm {rates['lit_mm']:.1f}; {'; '.join(others)}", flush=True)


def main(data: Path, scratch: Path) -> None:
    has_energon = importlib.util.find_spec("megatron") is not None
    packages = ["torch", "pillow", "transformers", *["megatron-energon"] * has_energon]
    print(
        ", ".join(f"{name} {version(name)}" for name in packages), "" if has_energon else "(Energon is not installed)"
    )
    processor, path = AutoProcessor.from_pretrained(SMOLVLM), data / "coco/annotations/captions_train2017.json"
    coco = [(sample.image.path, sample.captions[0]) for sample in open_source(Source(str(path)))[2]]

    def ours(entry: dict[str, Any], **options: Any) -> Iterator[Any]:
        return batches(
            train={"e": entry}, batch_size=peers.BATCH_SIZE, num_workers=1, **{"processor": processor, **options}
        )

    one_tile = partial(peers.processor_recipe, processor=processor, do_image_splitting=False)
    compare(
        "COCO, one tile",
        {"lit_mm": ours({"path": path}, max_tiles=1), "processor": one_tile(coco), "floor": peers.floor(coco)},
    )
    compare(
        "COCO, default tiling", {"lit_mm": ours({"path": path}), "processor": peers.processor_recipe(coco, processor)}
    )

    large = [(str(scratch / f"{number}.jpg"), text) for number, (_, text) in enumerate(coco[:16])]
    for (file, _), (original, _) in zip(large, coco, strict=False):
        Image.open(original).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC).save(file, quality=90)
    with open(scratch / "large.csv", "w", newline="") as table:
        csv.writer(table).writerows([("image", "caption"), *large])
    loaders = {
        "lit_mm": ours({"path": scratch / "large.csv"}, max_tiles=1),
        "processor": one_tile(large),
        "floor": peers.floor(large),
    }
    compare("12 megapixels, one tile", loaders)

    receipts = [
        (s.image.path, " ".join(word.text for word in s.words)) for s in open_source(Source(str(data / "sroie")))[2]
    ]
    document = {"path": data / "sroie", "task": {"name": "ocr", "style": "document"}}
    for work, pairs, entry, side, transform in (
        ("COCO, LLaVA at 336", coco, {"path": path}, 336, peers.llava_transform),
        ("Receipts, document at 1024", receipts, document, 1024, peers.document_transform),
    ):
        spec = ModelSpec(processor.tokenizer, "vicuna_v1.1", side, tokens_per_tile=576, fit="crop")
        loaders = {"lit_mm": ours(entry, processor=spec), "floor": peers.floor(pairs)}
        if has_energon:
            loaders["Energon"] = peers.energon(pairs, scratch / str(side), transform(side), spec.tokenizer, 576)
        compare(work, loaders)

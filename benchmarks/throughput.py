"""Samples per second through a whole loader with one worker, for lit_mm and its peers on COCO's photos."""

import importlib.util
import time
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from benchmarks import peers
from benchmarks.running import SMOLVLM, batches, medians
from lit_mm import ModelSpec
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source

COCO = "coco/annotations/captions_train2017.json"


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
    """In brackets: lit_mm's speed over the other's, and for the floor lit_mm's time over its time."""
    rates = medians({name: partial(rate, loader) for name, loader in loaders.items()}, rounds=3)
    own = rates.pop("lit_mm")
    others = (
        f"{name} {value:.1f} " + (f"({value / own:.2f}× its time)" if name == "floor" else f"({own / value:.2f}×)")
        for name, value in rates.items()
    )
    print(f"{work}: lit_mm {own:.1f}; {'; '.join(others)}", flush=True)


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def print_versions() -> None:
    optional = {"megatron": "megatron-energon", "trl": "trl"}
    versions = [f"{name} {version(name)}" for name in ("torch", "pillow", "transformers")]
    versions += [f"{name} {version(name) if installed(top) else 'not installed'}" for top, name in optional.items()]
    print(", ".join(versions))


def captioned(path: Path) -> peers.Pairs:
    return [(sample.image.path, sample.captions[0]) for sample in open_source(Source(str(path)))[2]]


def ours(entry: dict[str, Any], processor: Any, **options: Any) -> Iterator[Any]:
    return batches(train={"e": entry}, processor=processor, batch_size=peers.BATCH_SIZE, num_workers=1, **options)


def llava_spec(tokenizer: Any, side: int) -> ModelSpec:
    return ModelSpec(tokenizer, "vicuna_v1.1", side, tokens_per_tile=576, fit="crop")


def main(data: Path, scratch: Path) -> None:
    print_versions()
    processor, entry, coco = AutoProcessor.from_pretrained(SMOLVLM), {"path": data / COCO}, captioned(data / COCO)
    loaders = {
        "lit_mm": ours(entry, processor, max_tiles=1),
        "floor": peers.floor(coco, 512),
        "processor": peers.processor_recipe(coco, processor, do_image_splitting=False),
    }
    if installed("trl"):
        loaders["TRL"] = peers.trl(coco, AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False))
    compare("COCO, one tile", loaders)

    spec = llava_spec(processor.tokenizer, 336)
    loaders = {"lit_mm": ours(entry, spec), "floor": peers.floor(coco, 336, crop=True)}
    if installed("megatron"):
        loaders["Energon"] = peers.energon(coco, scratch / "shard", peers.llava_transform(336), spec.tokenizer, 576)
    compare("COCO, LLaVA at 336", loaders)

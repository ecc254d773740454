"""Samples per CPU second of each fast family on COCO captions, beside its processor and beside the bare pixel work.

All runs in one process and on one thread, and no model is built. Each processor is the tests' own, with its stand-in
tokenizer, and is given the image sizes of a published checkpoint.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.peers import PROMPT, Pairs
from benchmarks.running import batches, medians
from lit_mm.families.registry import family_of
from lit_mm.samples import Sample
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.vision.decoding import decode
from lit_mm.vision.geometry import Tiling
from lit_mm.vision.rendering import resize
from tests.families.real_sizes import at_real_size

IMAGES, BATCH_SIZE = 16, 4
LEAST_SPEED_UP, MOST_OVER_FLOOR = 4.0, 1.5
MEASURED = [
    *("qwen3_vl", "qwen3_5", "gemma3", "gemma4", "internvl"),
    *("llava_next", "llava_onevision", "paligemma", "perception_lm"),
]


def collated(processor: Any, batch: Pairs) -> Any:
    """The processor in a collator, as TRL's examples have it."""
    images, answers = [[Image.open(path).convert("RGB")] for path, _ in batch], [text for _, text in batch]
    options = {"images": images, "padding": True, "return_tensors": "pt"}
    if isinstance(processor, transformers.PaliGemmaProcessor):  # It has no template, and makes the labels itself.
        return processor(text=[f"<image>{PROMPT}"] * len(batch), suffix=answers, **options)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    chats = [[question, {"role": "assistant", "content": [{"type": "text", "text": text}]}] for text in answers]
    inputs = processor(text=processor.apply_chat_template(chats), **options)
    ids = inputs["input_ids"]
    return {
        **inputs,
        "labels": ids.masked_fill((inputs["attention_mask"] == 0) | (ids == processor.image_token_id), -100),
    }


def processor_pass(processor: Any, pairs: Pairs) -> None:
    # PerceptionLM's cannot stack images whose grids differ.
    size = 1 if isinstance(processor, transformers.PerceptionLMProcessor) else BATCH_SIZE
    for start in range(0, len(pairs), size):
        collated(processor, pairs[start : start + size])


def floor_pass(samples: Sequence[Sample], tilings: Sequence[Tiling]) -> None:
    """Decode each file and resize it to its canvas and its thumbnail, with lit_mm's kernels, which beat Pillow's."""
    for sample, tiling in zip(samples, tilings, strict=True):
        scale = max(new / old for new, old in zip(tiling.canvas, sample.image.size, strict=True))
        pixels = decode(sample.image, scale).pixels
        for size in [tiling.canvas, *[tiling.tile] * tiling.thumbnail]:
            resize(pixels, size)


def pillow_pass(samples: Sequence[Sample], tilings: Sequence[Tiling]) -> None:
    """The same work in Pillow. It is shown for comparison, and does not count towards the target."""
    for sample, tiling in zip(samples, tilings, strict=True):
        image = Image.open(sample.image.path).convert("RGB")
        for size in [tiling.canvas, *[tiling.tile] * tiling.thumbnail]:
            image.resize(size, Image.Resampling.BICUBIC)


def our_pass(stream: Iterator[Any]) -> None:
    for _ in range(IMAGES // BATCH_SIZE):
        next(stream)


def rate(one_pass: Callable[[], None]) -> float:
    start, passes = time.process_time(), 0
    while (spent := time.process_time() - start) < 0.2:
        one_pass()
        passes += 1
    return passes * IMAGES / spent


def row(name: str, samples: Sequence[Sample], pairs: Pairs, captions: Path) -> str:
    processor = at_real_size(name)[0]
    family = family_of(processor, choice=name)
    tilings = [family.tiling(sample.image.size, None) for sample in samples]
    tokens = [sum(family.image_text(tiling).repeats) for tiling in tilings]
    image_id = family.tokenizer.convert_tokens_to_ids(family.image_token)
    if (collated(processor, pairs[:1])["input_ids"] == image_id).sum() != tokens[0]:
        raise SystemExit(f"{name}: lit_mm and the processor make different numbers of tokens of one image.")
    options = {"batch_size": BATCH_SIZE, "num_workers": 0, "max_length": 16384, "image_tokens": 12288, "family": name}
    stream = batches(train={"coco": {"path": captions, "prompt": PROMPT}}, processor=processor, **options)
    passes = {
        "ours": partial(our_pass, stream),
        "processor": partial(processor_pass, processor, pairs),
        "floor": partial(floor_pass, samples, tilings),
        "pillow": partial(pillow_pass, samples, tilings),
    }
    ours, theirs, floor, pillow = medians({key: partial(rate, work) for key, work in passes.items()}).values()
    met = ours >= LEAST_SPEED_UP * theirs or floor <= MOST_OVER_FLOOR * ours
    return (
        f"| {name} | {sum(tokens) / IMAGES:,.0f} | {ours:.1f} | {theirs:.1f} | {floor:.1f} "
        f"| {ours / theirs:.2f}× | {floor / ours:.2f}× | {'yes' if met else 'no'} | {pillow / ours:.2f}× |"
    )


def main(data: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    index = open_source(Source(str(data / "coco/annotations/captions_train2017.json")))[2]
    samples = [measure(sample) for sample in islice(index, IMAGES)]
    pairs = [(sample.image.path, sample.captions[0]) for sample in samples]
    captions = scratch / "captions.jsonl"
    captions.write_text("".join(json.dumps({"image": path, "caption": text}) + "\n" for path, text in pairs))
    print(
        f"The target is at least {LEAST_SPEED_UP:g}× the processor's speed, "
        f"or at most {MOST_OVER_FLOOR:g}× the floor's time.\n\n"
        "| family | image tokens | lit_mm | processor | floor | speed over processor | time over floor | target met "
        "| time over Pillow |\n"
        "|---|--:|--:|--:|--:|--:|--:|---|--:|"
    )
    for name in MEASURED:
        print(row(name, samples, pairs, captions), flush=True)

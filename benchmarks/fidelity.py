"""SmolVLM's loss over COCO's captions at one tile, on lit_mm's fast pixels and on those of the model's processor."""

from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.running import SMOLVLM
from lit_mm import MultimodalDataModule

Inputs = dict[str, Any]


def paired_inputs(data: Path, processor: Any) -> Iterator[tuple[Inputs, Inputs]]:
    """The model's inputs for each caption: with our pixels, and with the processor's in their place."""
    entry = {"path": data / "coco/annotations/captions_val2017.json"}
    captions = MultimodalDataModule(
        test={"coco": entry},
        processor=processor,
        max_tiles=1,
        batch_size=1,
        pad_to=1,
        num_workers=0,
        exact_pixels=False,
    )
    captions.setup("test")
    for batch in captions.test_dataloader()[0]:
        image = Image.open(batch.targets[0].image).convert("RGB")
        pixels = processor.image_processor([image], do_image_splitting=False, return_tensors="pt")
        ours = batch.model_inputs()
        yield ours, {**ours, **pixels}


def digest(inputs: tuple[Inputs, ...]) -> str:
    """Changes with any token, label, mask or pixel."""
    state = blake2b(digest_size=8)
    for sample in inputs:
        for name, value in sorted(sample.items()):
            state.update(name.encode())
            state.update(value.numpy().tobytes() if torch.is_tensor(value) else repr(value).encode())
    return state.hexdigest()


@torch.inference_mode()
def mean_loss(model: torch.nn.Module, inputs: tuple[Inputs, ...]) -> float:
    return mean(model(**sample).loss.item() for sample in inputs)


def main(data: Path, scratch: Path) -> None:
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    ours, theirs = zip(*paired_inputs(data, AutoProcessor.from_pretrained(SMOLVLM)), strict=True)
    print(f"{len(ours)} captions, inputs {digest(ours + theirs)}", flush=True)
    print(f"lit_mm {mean_loss(model, ours):.3f}; processor {mean_loss(model, theirs):.3f}")

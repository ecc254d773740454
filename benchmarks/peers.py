"""Other ways to do the same job, each as an endless iterator of batches from one worker."""

import io
import random
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

from lit_mm.samples import ImageRef
from lit_mm.sources.headers import sized
from lit_mm.vision.decoding import decode
from lit_mm.vision.rendering import resize

Pairs = Sequence[tuple[str, str]]
"""Image path and answer."""
PROMPT = "Describe the image."
BATCH_SIZE = 8


def _loader(pairs: Pairs, collate: Callable[[Any], Any]) -> Iterator[Any]:
    sampler = RandomSampler(pairs, num_samples=10**7)
    return iter(DataLoader(pairs, BATCH_SIZE, sampler=sampler, num_workers=1, collate_fn=collate))


def floor(pairs: Pairs, side: int, crop: bool = False) -> Iterator[Any]:
    """Read, decode and resize to a square with lit_mm's kernels. Sizes are known beforehand, and no pixel is sent.

    With `crop` only the middle of the image is resized, and otherwise the image is stretched.
    """
    images = {path: sized(ImageRef(path)) for path, _ in pairs}

    def tile(image: ImageRef) -> Any:
        pixels = decode(image, side / min(image.size)).pixels
        if crop:
            short = min(pixels.shape[:2])
            top, left = ((length - short) // 2 for length in pixels.shape[:2])
            pixels = pixels[top : top + short, left : left + short]
        return resize(pixels, (side, side))

    return _loader(pairs, lambda batch: len([tile(images[path]).shape for path, _ in batch]))


def processor_recipe(pairs: Pairs, processor: Any, **options: Any) -> Iterator[Any]:
    """The model's processor in the collator, as TRL's examples have it."""

    def collate(batch: Pairs) -> Any:
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
        chats = [[question, {"role": "assistant", "content": [{"type": "text", "text": text}]}] for _, text in batch]
        images = [[Image.open(path).convert("RGB")] for path, _ in batch]
        inputs = processor(
            text=processor.apply_chat_template(chats), images=images, padding=True, return_tensors="pt", **options
        )
        ids = inputs["input_ids"]
        return {
            **inputs,
            "labels": ids.masked_fill((inputs["attention_mask"] == 0) | (ids == processor.image_token_id), -100),
        }

    return _loader(pairs, collate)


def trl(pairs: Pairs, processor: Any) -> Iterator[Any]:
    """The collator that TRL's `SFTTrainer` takes for a vision-language model."""
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    collator = DataCollatorForVisionLanguageModeling(processor)

    def example(path: str, text: str) -> dict[str, Any]:
        messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": text}]
        return {"images": [Image.open(path).convert("RGB")], "messages": messages}

    return _loader(pairs, lambda batch: dict(collator([example(*pair) for pair in batch])))


def llava_transform(side: int) -> Callable[[Image.Image], Any]:
    return transforms.Compose(
        [transforms.Resize(side, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(side)]
    )


def document_transform(side: int) -> Callable[[Image.Image], Any]:
    """The `document` style through Energon's merged transform, which warps once."""
    from megatron.energon.transforms import CustomTransform, MergeTransform

    class LongEdge(CustomTransform):
        def apply_transform(self, matrix: Any, size: Any) -> Any:
            factor = random.uniform(960, 1008) / 1024 * side / size.max()
            return self.scale(factor, factor) @ matrix, (size * factor).astype(size.dtype), None

    class Canvas(CustomTransform):
        def apply_transform(self, matrix: Any, size: Any) -> Any:
            return matrix, np.array([side, side]), None

    turn = transforms.RandomRotation(5, transforms.InterpolationMode.BILINEAR)
    return transforms.Compose(
        [
            MergeTransform([LongEdge(None), turn, transforms.RandomPerspective(0.1, 0.1), Canvas(None)]),
            transforms.ColorJitter((0.8, 1.2), (0.7, 1.0)),
            transforms.RandomGrayscale(0.5),
            transforms.RandomInvert(0.5),
            transforms.RandomAdjustSharpness(0, 0.5),
            transforms.RandomAdjustSharpness(2, 0.5),
        ]
    )


def energon(
    pairs: Pairs, folder: Path, transform: Callable[[Image.Image], Any], tokenizer: Any, image_tokens: int
) -> Iterator[Any]:
    """A prepared tar shard and a task encoder that gives normalised pixels, ids and labels."""
    from megatron import energon as e

    folder.mkdir()
    with tarfile.open(folder / "shard.tar", "w") as shard:
        for number, (path, text) in enumerate(pairs):
            for ending, content in (("jpg", Path(path).read_bytes()), ("txt", text.encode())):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    e.BaseWebdatasetFactory.prepare_dataset(folder, ["shard.tar"], split_parts_ratio=[("train", 1.0)], workers=1)
    kind = "sample_type: {__module__: megatron.energon, __class__: CaptioningSample}"
    (folder / ".nv-meta/dataset.yaml").write_text(f"{kind}\nfield_map: {{image: jpg, caption: txt}}\n")
    finish = transforms.Compose([transform, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])
    image_id = tokenizer.convert_tokens_to_ids("<image>")

    class Encoder(e.TaskEncoder):
        decoder = e.SampleDecoder(image_decode="pilrgb")

        def encode_sample(self, sample: Any) -> Any:
            prompt = [image_id] * image_tokens + tokenizer.encode(f"USER: {PROMPT} ASSISTANT:")
            answer = tokenizer.encode(f" {sample.caption}{tokenizer.eos_token}")
            return finish(sample.image), torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)

        def batch(self, samples: list[Any]) -> Any:
            images, *texts = zip(*samples, strict=True)
            return torch.stack(images), *(torch.nn.utils.rnn.pad_sequence(list(rows), True) for rows in texts)

    dataset = e.get_train_dataset(
        folder,
        batch_size=BATCH_SIZE,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
        worker_config=e.WorkerConfig(rank=0, world_size=1, num_workers=1),
    )
    return iter(e.get_loader(dataset))

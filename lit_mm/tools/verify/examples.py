"""The samples of the checks: their files, and the inputs that the model's own processor makes of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.families.chat_format import ChatFormat
from lit_mm.samples import Size
from lit_mm.text.templates import Content, Said, Slot

BOX_IMAGE_SIZE = (420, 250)
BOX = (130, 40, 270, 150)
"""Off the centre on both axes, so that a flip or a swap of the axes moves it."""
CLIP_RATE, FRAMES_TAKEN = 2, 4
_CLIP_LENGTH, _CLIP_SIZE = 16, (160, 96)


@dataclass(frozen=True)
class Example:
    name: str
    rounds: tuple[tuple[str, str], ...]
    """Question and answer. No answer occurs in another text of the chat."""
    sizes: tuple[Size, ...] = ()
    """Of the images, which open the first question."""
    video: bool = False
    """Whether a clip opens it instead."""

    @property
    def texts(self) -> list[str]:
        return [text for pair in self.rounds for text in pair]

    @property
    def answers(self) -> list[str]:
        return [answer for _, answer in self.rounds]

    def images(self) -> list[Image.Image]:
        return [_picture(size, number) for number, size in enumerate(self.sizes)]

    def frames(self) -> list[Image.Image]:
        return [_picture(_CLIP_SIZE, number) for number in range(_CLIP_LENGTH * self.video)]


def _picture(size: Size, seed: int) -> Image.Image:
    """Smooth, so that ways of resizing agree on it, and never black, which is what padding is."""
    colours = np.random.default_rng([*size, seed]).integers(40, 216, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


ONE_IMAGE = Example("one image", (("What is in the picture?", "A red square on the left."),), ((320, 240),))
TEXT_ONLY = Example("text only", (("Name a color.", "Green is one of them."),))
SEVERAL_TURNS = Example(
    "several turns",
    (("How many shapes are there?", "There are three shapes."), ("And circles?", "2 of them, in blue.")),
    ((97, 211),),
)
EXAMPLES = (
    ONE_IMAGE,
    TEXT_ONLY,
    Example("several images", (("Which is large?", "The top one is large."),), ((150, 150), (61, 43))),
    SEVERAL_TURNS,
    Example("a long image", (("Describe it.", "It shows a small ring."),), ((701, 131),)),
)
VIDEO = Example("a video", (("What happens?", "The colors are not still."),), video=True)


def write_chats(folder: Path, examples: Sequence[Example]) -> Path:
    records = []
    for example in examples:
        files = [f"{example.name} {number}.png" for number in range(len(example.sizes))]
        for image, file in zip(example.images(), files, strict=True):
            image.save(folder / file, compress_level=1)
        media: dict[str, object] = {"image": files} if files else {}
        if example.video:
            (folder / example.name).mkdir()
            for number, frame in enumerate(example.frames()):
                frame.save(folder / example.name / f"{number}.png", compress_level=1)
            media = {"video": example.name, "fps": CLIP_RATE}
        texts = example.texts
        texts[0] = "<image>" * len(files) + "<video>" * example.video + texts[0]
        turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
        records.append({"id": example.name, "conversations": turns, **media})
    (folder / "chats.json").write_text(json.dumps(records), encoding="utf-8")
    return folder / "chats.json"


def write_box(folder: Path) -> Path:
    """A red box on grey, in COCO's format."""
    image, (left, top, right, bottom) = Image.new("RGB", BOX_IMAGE_SIZE, (90, 90, 90)), BOX
    image.paste((255, 0, 0), BOX)
    image.save(folder / "box.png")
    content = {
        "images": [{"id": 1, "file_name": "box.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}],
        "categories": [{"id": 1, "name": "square"}],
    }
    (folder / "instances.json").write_text(json.dumps(content), encoding="utf-8")
    return folder / "instances.json"


def reference_inputs(chat_format: ChatFormat, example: Example) -> dict[str, Any] | None:
    """None where the processor has no form for such an example."""
    processor, images = chat_format.family.processor, example.images()
    if _takes_a_suffix(processor) and chat_format.template == chat_format.family.template:
        if len(example.rounds) > 1 or not images:
            return None
        ((question, answer),) = example.rounds
        prompt = str(processor.image_token) * len(images) + question
        return dict(processor(text=[prompt], images=[images], suffix=[answer], return_tensors="pt"))
    text = _with_end_tokens(_text(chat_format, example), chat_format, example)
    # As `apply_chat_template` does: a template that writes the first token gets no second one.
    first = chat_format.tokenizer.bos_token
    options: dict[str, bool] = {"add_special_tokens": False} if first and text.startswith(first) else {}
    if len(images) > 1 and type(processor).__name__ == "PerceptionLMProcessor":
        return _with_joined_tiles(processor(text=[text], images=[images], **options))
    media = _clip_arguments(example) if example.video else {"images": [images] if images else None}
    made = processor(text=[text], return_tensors="pt", **media, **options)
    return {name: value for name, value in made.items() if name != "video_metadata"}


def _clip_arguments(example: Example) -> dict[str, Any]:
    """The processor gets every frame, and chooses among them itself."""
    frames = np.stack([np.asarray(frame) for frame in example.frames()])
    facts = {"total_num_frames": len(frames), "fps": CLIP_RATE, "duration": len(frames) / CLIP_RATE}
    sampling = {"do_sample_frames": True, "num_frames": FRAMES_TAKEN, "fps": None}
    return {"videos": [frames], "video_metadata": [facts], **sampling}


def _with_joined_tiles(made: Any) -> dict[str, Any]:
    """PerceptionLM's processor cannot stack images whose grids differ. Its model takes the tiles in any grouping."""
    tiles = torch.cat(list(made.pop("pixel_values")))
    return {name: torch.as_tensor(value) for name, value in made.items()} | {"pixel_values": tiles[None]}


def tokenizer_ids(chat_format: ChatFormat, example: Example) -> torch.Tensor:
    """For a model without a processor: the ids of the template's text, with one token for each image."""
    text, tokenizer = _with_end_tokens(_text(chat_format, example), chat_format, example), chat_format.tokenizer
    written = bool(tokenizer.bos_token and text.startswith(str(tokenizer.bos_token)))
    return torch.tensor(tokenizer.encode(text, add_special_tokens=not written))


def _takes_a_suffix(processor: Any) -> bool:
    """PaliGemma's has no template. It takes the question, and the answer apart from it."""
    return any(kind.__name__ == "PaliGemmaProcessor" for kind in type(processor).__mro__)


def _text(chat_format: ChatFormat, example: Example) -> str:
    turns: list[Said[Content]] = [
        Said(("user", "assistant")[number % 2], [text]) for number, text in enumerate(example.texts)
    ]
    turns[0] = Said("user", [*[None] * len(example.sizes), *[Slot.VIDEO] * example.video, example.texts[0]])
    template, processor = chat_format.encoder().template, chat_format.family.processor
    messages = [{"role": turn.role, "content": list(map(_typed, turn.content))} for turn in turns]
    if processor is not None and template.typed:
        text = str(processor.apply_chat_template(messages, chat_template=template.source, tokenize=False))
        if not example.video or str(processor.video_token) in text:
            return text
        if template.source == processor.chat_template:  # SmolVLM's knows no clips, so its processor has a second one.
            return str(processor.apply_chat_template(messages, tokenize=False))
    text = template.render(turns)  # The processor would not know where such a template wants the images.
    return text.replace(template.image_token, str(processor.video_token)) if example.video else text


def _typed(part: str | Slot | None) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image" if part is None else "video"}


def _with_end_tokens(text: str, chat_format: ChatFormat, example: Example) -> str:
    """Where a template writes nothing that ends an answer, lit_mm adds a token, so that the model learns to stop."""
    endings = chat_format.encoder().endings
    for answer in example.answers:
        if not text.partition(answer)[2].lstrip().startswith((endings.last, endings.earlier)):
            text = text.replace(answer, answer + endings.last)
    before, answer, after = text.rpartition(example.answers[-1])
    return chat_format.encoder().opened(before) + answer + after

"""The samples of the checks, and their files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lit_mm.samples import Size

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

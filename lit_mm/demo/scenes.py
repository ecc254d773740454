"""Draw scenes of one to three coloured shapes, and write their labels as COCO, LLaVA, VQA and SROIE files."""

import json
from dataclasses import dataclass
from pathlib import Path

from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from lit_mm.runtime.seeding import generator, pick
from lit_mm.samples import corners

SCENES = {"train": 3000, "val": 40, "test": 300}
SIDE = 96
COLOURS = {
    "red": (225, 40, 40),
    "green": (40, 175, 60),
    "blue": (45, 75, 230),
    "yellow": (240, 225, 45),
    "cyan": (50, 220, 225),
    "magenta": (230, 55, 220),
    "orange": (245, 140, 25),
    "purple": (120, 40, 165),
}
BACKGROUNDS = {"black": (15, 15, 15), "grey": (125, 125, 125), "white": (240, 240, 240)}
KINDS = ("circle", "square", "triangle")
_COUNTS = ("one", "two", "three")


@dataclass(frozen=True)
class Shape:
    colour: str
    kind: str
    box: tuple[int, int, int, int]

    @property
    def name(self) -> str:
        return f"{self.colour} {self.kind}"

    @property
    def place(self) -> str:
        x0, y0, x1, y1 = self.box
        return f"{'top' if y0 + y1 < SIDE else 'bottom'} {'left' if x0 + x1 < SIDE else 'right'}"


@dataclass(frozen=True)
class Scene:
    background: str
    shapes: tuple[Shape, ...]
    """In reading order, each of another colour and in another quarter."""

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIDE, SIDE), BACKGROUNDS[self.background])
        pen = ImageDraw.Draw(image)
        for shape in self.shapes:
            x0, y0, x1, y1 = shape.box
            if shape.kind == "triangle":
                pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1 - 1) / 2, y0)], COLOURS[shape.colour])
            else:
                (pen.ellipse if shape.kind == "circle" else pen.rectangle)(
                    (x0, y0, x1 - 1, y1 - 1), COLOURS[shape.colour]
                )
        return image

    def caption(self) -> str:
        names = " and ".join(f"{'an' if shape.colour == 'orange' else 'a'} {shape.name}" for shape in self.shapes)
        return f"{names.capitalize()} on {self.background}."

    def questions(self, rng: Generator) -> list[tuple[str, str, str]]:
        """Kind, question and answer, one of each kind."""
        first, second = pick(rng, self.shapes), pick(rng, self.shapes)
        return [
            ("colour", f"What colour is the shape at the {first.place}?", first.colour),
            ("place", f"Where is the {second.colour} shape?", second.place),
            ("count", "How many shapes are there?", _COUNTS[len(self.shapes) - 1]),
            ("background", "What colour is the background?", self.background),
        ]


def random_scene(rng: Generator) -> Scene:
    count, half, shapes = int(rng.integers(1, 4)), SIDE // 2, []
    quarters = sorted(rng.permutation(4)[:count].tolist())
    for quarter, colour in zip(quarters, rng.permutation(list(COLOURS)).tolist(), strict=False):
        size = int(rng.integers(30, 47))
        x, y = (half * corner + int(rng.integers(0, half - size + 1)) for corner in (quarter % 2, quarter // 2))
        shapes.append(Shape(colour, pick(rng, KINDS), (x, y, x + size, y + size)))
    return Scene(pick(rng, list(BACKGROUNDS)), tuple(shapes))


def write_demo(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    for split, count in SCENES.items():
        scenes = {f"{split}_{number:04d}": random_scene(generator("demo", split, number)) for number in range(count)}
        for name, scene in scenes.items():
            scene.draw().save(folder / "images" / f"{name}.jpg", quality=92, subsampling=0)
        _write(folder / f"captions_{split}.json", _coco_captions(scenes))
        _write(folder / f"chat_{split}.json", [_chat(name, scene) for name, scene in scenes.items()])
        _write(folder / f"vqa_{split}.json", [record for item in scenes.items() for record in _questions(*item)])
        _write(folder / f"instances_{split}.json", _coco_instances(scenes))
        _write_signs(folder / "signs" / split, count // 4)


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")


def _coco_images(scenes: dict[str, Scene]) -> list[dict[str, object]]:
    return [
        {"id": number, "file_name": f"{name}.jpg", "width": SIDE, "height": SIDE} for number, name in enumerate(scenes)
    ]


def _coco_captions(scenes: dict[str, Scene]) -> dict[str, object]:
    captions = [{"id": n, "image_id": n, "caption": scene.caption()} for n, scene in enumerate(scenes.values())]
    return {"images": _coco_images(scenes), "annotations": captions}


def _coco_instances(scenes: dict[str, Scene]) -> dict[str, object]:
    names, annotations = [f"{colour} {kind}" for colour in COLOURS for kind in KINDS], list[dict[str, object]]()
    for number, scene in enumerate(scenes.values()):
        for shape in scene.shapes:
            x0, y0, x1, y1 = shape.box
            place = {"image_id": number, "category_id": names.index(shape.name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            annotations.append({"id": len(annotations) + 1, **place, "area": (x1 - x0) * (y1 - y0), "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    return {"images": _coco_images(scenes), "annotations": annotations, "categories": categories}


def _write_signs(folder: Path, count: int) -> None:
    """Two words on white, with their places and their fields, laid out as SROIE's receipts are."""
    for part in ("img", "box", "key"):
        (folder / part).mkdir(parents=True)
    font = ImageFont.load_default(22)
    for number in range(count):
        rng, image, rows = generator("sign", folder.name, number), Image.new("RGB", (SIDE, SIDE), "white"), []
        fields, pen = {"colour": pick(rng, list(COLOURS)), "shape": pick(rng, KINDS)}, ImageDraw.Draw(image)
        for line, word in enumerate(fields.values()):
            corner = int(rng.integers(2, 6)), 48 * line + int(rng.integers(8, 13))
            pen.text(corner, word, "black", font)
            rows.append(",".join([*(f"{value:g}" for value in corners(pen.textbbox(corner, word, font))), word]))
        name = f"sign_{folder.name}_{number:04d}"
        image.save(folder / "img" / f"{name}.png")
        (folder / "box" / f"{name}.csv").write_text("\n".join(rows), encoding="utf-8")
        _write(folder / "key" / f"{name}.json", fields)


def _chat(name: str, scene: Scene) -> dict[str, object]:
    rng, turns = generator("chat", name), list[dict[str, str]]()
    questions = scene.questions(rng)
    for number in rng.permutation(len(questions))[:2]:
        _, question, answer = questions[number]
        turns += [
            {"from": "human", "value": question if turns else f"<image>\n{question}"},
            {"from": "gpt", "value": answer},
        ]
    return {"id": name, "image": f"{name}.jpg", "conversations": turns}


def _questions(name: str, scene: Scene) -> list[dict[str, str]]:
    return [
        {"question_id": f"{name}_{kind}", "image": f"{name}.jpg", "question": question, "answer": answer, "kind": kind}
        for kind, question, answer in scene.questions(generator("vqa", name))
    ]

"""Scenes of one to three coloured shapes, and true things to say about them."""

from dataclasses import dataclass

from numpy.random import Generator
from PIL import Image, ImageDraw

from lit_mm.runtime.seeding import pick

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

"""Draw the tutorial's dataset: pictures of dice, and a table of their captions.

python examples/draw_dice.py dice

Two captions name the wrong colour, for the tutorial's review to find.
"""

import argparse
import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

COUNT = 80
SIDE = 512
WRONGLY_CAPTIONED = (12, 45)
COLOURS = {"red": (200, 35, 40), "green": (30, 140, 70), "blue": (35, 80, 190), "black": (35, 35, 40)}
CORNERS = [(-1, -1), (1, 1), (-1, 1), (1, -1)]
PIPS = {
    "one": [(0, 0)],
    "two": CORNERS[:2],
    "three": [*CORNERS[:2], (0, 0)],
    "four": CORNERS,
    "five": [*CORNERS, (0, 0)],
    "six": [*CORNERS, (-1, 0), (1, 0)],
}


def table(rng: random.Random) -> Image.Image:
    """Light wood, as stripes of slightly different brightness."""
    grain = Image.new("RGB", (1, SIDE // 8))
    wood = (rng.randint(205, 230), rng.randint(175, 195), rng.randint(130, 160))
    for row in range(grain.height):
        shade = rng.randint(-12, 12)
        grain.putpixel((0, row), tuple(channel + shade for channel in wood))
    return grain.resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def die(colour: str, number: str) -> Image.Image:
    face = Image.new("RGBA", (600, 600))
    pen = ImageDraw.Draw(face)
    pen.rounded_rectangle((0, 0, 599, 599), radius=90, fill=COLOURS[colour])
    for column, row in PIPS[number]:
        x, y = 300 + 160 * column, 300 + 160 * row
        pen.ellipse((x - 55, y - 55, x + 55, y + 55), fill="white")
    return face


def photo(colour: str, number: str, rng: random.Random) -> Image.Image:
    size = rng.randint(220, 340)
    thrown = die(colour, number).rotate(rng.uniform(0, 360), expand=True).resize((size, size))
    x, y = rng.randint(10, SIDE - size - 20), rng.randint(10, SIDE - size - 20)
    shadow = Image.new("L", (SIDE, SIDE))
    shadow.paste(130, (x + 10, y + 14), thrown)
    picture = table(rng)
    picture.paste("black", mask=shadow.filter(ImageFilter.GaussianBlur(10)))
    picture.paste(thrown, (x, y), thrown)
    return picture


def write_dataset(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng, rows = random.Random(0), [("id", "image", "caption")]
    for index in range(COUNT):
        colour, number = rng.choice([*COLOURS]), rng.choice([*PIPS])
        photo(colour, number, rng).save(folder / f"{index:02}.jpg", quality=90)
        if index in WRONGLY_CAPTIONED:
            colour = "blue" if colour == "red" else "red"
        rows.append((f"{index:02}", f"{index:02}.jpg", f"A {colour} die showing {number}."))
    with open(folder / "captions.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    print(f"Wrote {COUNT} pictures and captions.csv to {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw the tutorial's pictures of dice, with their captions.")
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Name a new folder, or delete that one.")
    write_dataset(folder)

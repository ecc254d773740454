"""The review page of 20,000 samples: its size, its pictures, and the time until Chromium shows the first of them.

The images and true texts are real, and each sample has a file name of its own, so that none shares a picture. The
losses and predictions are drawn at random, as the page does not care where they came from.
"""

import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.chromium import chromium
from lit_mm.samples import ImageRef
from lit_mm.tools.review.page import review_page
from lit_mm.tools.review.records import Curve, Review, ReviewedEntry, ReviewedSample, ScoredAnswer, ShownBox, Token

SAMPLES, STEPS, ROUNDS = 20_000, 20_000, 5
Original = tuple[Path, str, tuple[ShownBox, ...]]
"""An image, its true text and its true boxes."""
_FIRST_PICTURE_DRAWN = """
const done = arguments[0];
(function look() {
  const image = document.querySelector("main image");
  if (image) image.decode().then(() => requestAnimationFrame(() => setTimeout(done)));
  else setTimeout(look, 5);
})();
"""


def photos(data: Path) -> list[Original]:
    originals = []
    for split in ("train2017", "val2017"):
        instances = json.loads((data / f"coco/annotations/instances_{split}.json").read_text())
        captions = json.loads((data / f"coco/annotations/captions_{split}.json").read_text())["annotations"]
        caption_of = {caption["image_id"]: caption["caption"] for caption in captions}
        names = {category["id"]: category["name"] for category in instances["categories"]}
        for image in instances["images"]:
            own = [
                (names[one["category_id"]], *one["bbox"])
                for one in instances["annotations"]
                if one["image_id"] == image["id"]
            ]
            boxes = tuple(ShownBox(name, (x, y, x + width, y + height)) for name, x, y, width, height in own)
            originals.append((data / "coco" / split / image["file_name"], caption_of[image["id"]], boxes))
    return originals


def receipts(data: Path) -> list[Original]:
    def text(image: Path) -> str:
        lines = (data / f"sroie/box/{image.stem}.csv").read_text().splitlines()
        return "\n".join(line.split(",", 8)[8] for line in lines if line)

    return [(image, text(image), ()) for image in sorted((data / "sroie/img").glob("*.jpg"))]


def review_of(name: str, originals: list[Original], folder: Path, count: int = SAMPLES) -> Review:
    rng, samples = random.Random(0), []
    folder.mkdir(parents=True)
    for rank in range(count):
        image, truth, boxes = originals[rank % len(originals)]
        (link := folder / f"{rank:012d}.jpg").symlink_to(image)
        tokens = tuple(Token(text, rng.expovariate(1.5)) for text in re.findall(r"\s*(?:\w{1,4}|\S)", truth))
        prediction = "".join(letter if rng.random() > 0.03 else rng.choice("0O1I5S ") for letter in truth)
        guesses = [ShownBox(box.category, tuple(value + rng.gauss(0, 8) for value in box.box)) for box in boxes]
        loss, prompt = 5 - 5 * rank / count, "What does the image show?"
        sample = ReviewedSample(
            key=f"{name}/{link.stem}",
            badness=loss,
            prompt=prompt,
            truths=(truth,),
            prediction=prediction,
            loss=loss,
            scores={"score": rng.random()},
            categories=tuple(sorted({box.category for box in boxes})),
            group=f"site {rank % 7}",
            images=(ImageRef(str(link), link.name),),
            true_boxes=boxes,
            predicted_boxes=tuple(guesses),
            answers=(ScoredAnswer(prompt, tokens),),
        )
        samples.append(sample)
    reads = name == "receipts"
    entry = ReviewedEntry(
        "train", name, "ocr" if reads else "caption", tuple(samples), "loss", reads, (), f"data.train.{name}.exclude"
    )
    losses = tuple(3 * 0.9998**step + rng.random() / 4 for step in range(STEPS))
    return Review(name, "last.ckpt", STEPS, (entry,), (Curve("train/loss", tuple(range(STEPS)), losses),))


def opened(page: Path, profile: Path) -> tuple[float, float, str]:
    """Seconds to the first picture, in a browser that has just started and once more; and what the page holds."""
    with chromium(profile) as browser:
        seconds = []
        for _ in range(2):
            browser.get("about:blank")
            start = time.perf_counter()
            browser.get(page.as_uri())
            browser.execute_async_script(_FIRST_PICTURE_DRAWN)
            seconds.append(time.perf_counter() - start)
        return seconds[0], seconds[1], browser.find_element("css selector", "#entries summary").text


def main(data: Path, scratch: Path) -> None:
    readers: dict[str, Callable[[Path], list[Original]]] = {"photos": photos, "receipts": receipts}
    for name, read in readers.items():
        review, page = review_of(name, read(data), scratch / name), scratch / f"{name}.html"
        start = time.perf_counter()
        page.write_text(review_page(review), encoding="utf-8")
        writing = time.perf_counter() - start
        first, again, summaries = zip(
            *(opened(page, scratch / f"{name}-{turn}") for turn in range(ROUNDS)), strict=True
        )
        print(
            f"{name}: {summaries[0]}. {page.stat().st_size / 1e6:.1f} MB, written in {writing:.0f} s, "
            f"opens in {statistics.median(first):.2f} s (at most {max(first):.2f}), "
            f"and again in {statistics.median(again):.2f} s",
            flush=True,
        )

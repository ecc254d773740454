"""How many planted faults `lit-mm review` ranks in the top tenth, with a model that was trained on the faulty data.

    python -m benchmarks.wrong_labels FOLDER [demo] [demo_rec] [--seed N]

In a copy of the demo's training data, 5% of the answers are swapped for other valid ones, and 5% of the boxes are moved
to an IoU of 0.2 to 0.5. Each run takes some minutes, and one that FOLDER already holds is not trained again.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from lit_mm.demo import demo_folder
from lit_mm.demo.scenes import SIDE

SHARE = 0.05
_MACHINE = ("data.num_workers=0", "trainer.enable_progress_bar=false")
"""They change no result."""
FILES = {
    "vqa": "vqa_train.json",
    "chat": "chat_train.json",
    "captions": "captions_train.json",
    "rec": "instances_train.json",
    "reg": "instances_train.json",
    "detection": "instances_train.json",
}
RUNS = {
    "demo": ([], ("vqa", "chat", "captions")),
    "demo_rec": (["experiment=demo_rec"], ("rec", "reg", "detection")),
}
"""Each run's overrides, and the train entries that get faulty data."""


def chosen(items: list[Any], rng: Generator) -> list[Any]:
    return [items[number] for number in rng.permutation(len(items))[: round(SHARE * len(items))]]


def other(valid: set[str], answer: str, rng: Generator) -> str:
    return str(rng.choice(sorted(valid - {answer})))


def swap_vqa(records: list[Any], rng: Generator) -> list[str]:
    valid = defaultdict(set)
    for record in records:
        valid[record["kind"]].add(record["answer"])
    faulty = chosen(records, rng)
    for record in faulty:
        record["answer"] = other(valid[record["kind"]], record["answer"], rng)
    return [record["question_id"] for record in faulty]


def swap_chat(records: list[Any], rng: Generator) -> list[str]:
    """One of the two answers of a chat."""

    def kind(turns: list[Any], number: int) -> tuple[bool, str]:
        question = turns[number - 1]["value"].removeprefix("<image>\n")
        return "background" in question, question.split()[0]

    valid = defaultdict(set)
    for record in records:
        for number in (1, 3):
            valid[kind(record["conversations"], number)].add(record["conversations"][number]["value"])
    faulty = chosen(records, rng)
    for record in faulty:
        turns, number = record["conversations"], int(rng.choice((1, 3)))
        turns[number]["value"] = other(valid[kind(turns, number)], turns[number]["value"], rng)
    return [record["id"] for record in faulty]


def swap_captions(coco: Any, rng: Generator) -> list[str]:
    valid = {annotation["caption"] for annotation in coco["annotations"]}
    faulty = chosen(coco["annotations"], rng)
    for annotation in faulty:
        annotation["caption"] = other(valid, annotation["caption"], rng)
    return [str(annotation["image_id"]) for annotation in faulty]


def move_boxes(coco: Any, rng: Generator) -> list[tuple[str, list[int]]]:
    """Each moved box keeps its size and stays in the image."""
    faulty = chosen(coco["annotations"], rng)
    for annotation in faulty:
        x, y, width, height = annotation["bbox"]
        while True:
            new_x, new_y = int(rng.integers(SIDE - width + 1)), int(rng.integers(SIDE - height + 1))
            shared = max(width - abs(new_x - x), 0) * max(height - abs(new_y - y), 0)
            if 0.2 <= shared / (2 * width * height - shared) <= 0.5:
                break
        annotation["bbox"] = [new_x, new_y, width, height]
    return [(str(annotation["image_id"]), annotation["bbox"]) for annotation in faulty]


def plant(folder: Path, seed: int) -> dict[str, list[Any]]:
    """Write the faulty files, and return the faults of each."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "images").exists():
        (folder / "images").symlink_to(demo_folder() / "images")
    faults: dict[str, list[Any]] = {}
    spoilers = {"vqa": swap_vqa, "chat": swap_chat, "captions": swap_captions, "detection": move_boxes}
    for number, (entry, spoil) in enumerate(spoilers.items()):
        content = json.loads((demo_folder() / FILES[entry]).read_text())
        faults[FILES[entry]] = spoil(content, np.random.default_rng([seed, number]))
        if not (folder / FILES[entry]).exists():
            (folder / FILES[entry]).write_text(json.dumps(content))
    return faults


def lit_mm(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "lit_mm", *map(str, words)], check=True, stdout=sys.stderr)


def train(folder: Path, name: str) -> None:
    overrides, entries = RUNS[name]
    if not (folder / name / "metrics.json").exists():
        paths = [f"++data.train.{entry}.path={folder / 'data' / FILES[entry]}" for entry in entries]
        lit_mm("train", *overrides, *paths, *_MACHINE, f"run_dir={folder / name}")


def reviewed(folder: Path, name: str, entry: str) -> dict[str, Any]:
    file = folder / f"{name}.{entry}.json"
    lit_mm("review", folder / name, "--entry", f"train.{entry}", "--json", file, "--generate", 0)
    return json.loads(file.read_text())


def report(what: str, ranking: list[Any], faults: list[Any]) -> None:
    tenth, planted = ranking[: len(ranking) // 10], set(faults)
    found = len(planted & set(tenth))
    print(f"{what}: {found} of {len(planted)} ({found / len(planted):.1%}) in the top {len(tenth)} of {len(ranking)}")


def measure(folder: Path, name: str, entry: str, faults: list[Any]) -> None:
    review = reviewed(folder, name, entry)
    samples = [sample["key"].removeprefix(f"{entry}/") for sample in review["samples"]]
    if not review["boxes"]:
        report(f"{name}, {entry}, samples", samples, faults)
        return
    boxes = [(box["key"].removeprefix(f"{entry}/"), *box["box"]) for box in review["boxes"]]
    report(f"{name}, {entry}, boxes", boxes, [(key, x, y, x + w, y + h) for key, (x, y, w, h) in faults])
    report(f"{name}, {entry}, images", samples, [key for key, _ in faults])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve() / f"seed{arguments.seed}"
    faults = plant(folder / "data", arguments.seed)
    for name in arguments.runs:
        train(folder, name)
        for entry in RUNS[name][1]:
            measure(folder, name, entry, faults[FILES[entry]])


if __name__ == "__main__":
    main()

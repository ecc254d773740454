"""DPO on SugarCrepe's true and false captions, scored on images that it has not trained on.

The images are cut into two halves: one to train on, and one to test on.
"""

import contextlib
import io
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.running import SMOLVLM
from lit_mm import Pipeline
from lit_mm.batches.batch import IGNORE
from lit_mm.cli import main as lit_mm

PROMPT = "Describe the image in one sentence."
BETA = 0.1
SETTINGS = (
    *("experiment=dpo", f"model.dpo_beta={BETA}", "model.dtype=bfloat16", "model.feature_cache_gb=1"),
    *("data.num_workers=0", "data.pad_to=1", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"),
)
SHOWN = ("own", "shuffled")
"""Each held-out pair is scored with its own image, and with another held-out image."""
RESAMPLES = 10_000

Wins = NDArray[np.float64]
"""For each pair 1 if the true caption is preferred, 0 if the false one is, and 0.5 for a tie."""


@dataclass(frozen=True)
class Pair:
    id: str
    image: str
    prompt: str
    chosen: str
    rejected: str


def read_pairs(data: Path) -> list[Pair]:
    return [
        Pair(
            f"{file.stem}_{number}",
            str(data / "coco/val2017" / record["filename"]),
            PROMPT,
            record["caption"].strip(),
            record["negative_caption"].strip(),
        )
        for file in sorted((data / "sugar-crepe").glob("*.json"))
        for number, record in json.loads(file.read_text(encoding="utf-8")).items()
    ]


def halves(pairs: Sequence[Pair]) -> list[list[Pair]]:
    images = np.random.default_rng(0).permutation(sorted({pair.image for pair in pairs}))
    return [[pair for pair in pairs if pair.image in images[start::2]] for start in (0, 1)]


def with_other_images(pairs: Sequence[Pair]) -> list[Pair]:
    """No image keeps its place."""
    images = np.random.default_rng(1).permutation(sorted({pair.image for pair in pairs})).tolist()
    other = dict(zip(images, images[1:] + images[:1], strict=True))
    return [replace(pair, image=other[pair.image]) for pair in pairs]


def train_and_test(folder: Path, train: Sequence[Pair], test: Sequence[Pair]) -> None:
    folder.mkdir(parents=True)
    for name, pairs in (("train", train), ("own", test), ("shuffled", with_other_images(test))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(asdict(pair)) + "\n" for pair in pairs), "utf-8")
    entries = [f"+data.test.{name}={{path: '{folder / name}.jsonl', task: preference}}" for name in SHOWN]
    arguments = ["lit-mm", "train", *SETTINGS, f"pairs={folder / 'train.jsonl'}", *entries, f"run_dir={folder / 'run'}"]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()):
        lit_mm()


def answer_tokens(file: Path) -> Iterator[tuple[str, list[int]]]:
    """Each pair's key, with the tokens of its two answers."""
    entry = {"path": str(file), "task": "preference"}
    with contextlib.redirect_stdout(io.StringIO()):
        pipeline = Pipeline(test={"own": entry}, processor=SMOLVLM, max_tiles=1, num_workers=0, batch_size=1)
        loader = pipeline.eval_loaders("test")["own"]
    for batch in loader:
        yield batch.keys[0][0], [int((side.labels != IGNORE).sum()) for side in (batch.chosen, batch.rejected)]


def by_id(found: Mapping[str, Sequence[float]], pairs: Sequence[Pair]) -> NDArray[np.float64]:
    """(pairs, 2), from values by `ENTRY/ID`."""
    values = {key.partition("/")[2]: value for key, value in found.items()}
    return np.array([values[pair.id] for pair in pairs], dtype=np.float64)


def wins(values: NDArray[np.float64]) -> Wins:
    return (np.sign(values[:, 0] - values[:, 1]) + 1) / 2


def model_wins(folder: Path, pairs: Sequence[Pair]) -> dict[tuple[str, str, str], Wins]:
    """By the rule, by before or after, and by the image shown. The model before DPO is the reference."""
    tokens = by_id(dict(answer_tokens(folder / "own.jsonl")), pairs)
    found = {}
    for shown in SHOWN:
        text = (folder / f"run/predictions/{shown}.jsonl").read_text(encoding="utf-8")
        scores = {line["key"]: line["scores"] for line in map(json.loads, text.splitlines())}
        after, rewards = (
            by_id({key: [own[f"chosen_{name}"], own[f"rejected_{name}"]] for key, own in scores.items()}, pairs)
            for name in ("log_prob", "reward")
        )
        for when, log_probs in (("before", after - rewards / BETA), ("after", after)):
            found["log-probability", when, shown] = wins(log_probs)
            found["log-probability per token", when, shown] = wins(log_probs / tokens)
        found["reward", "after", shown] = wins(rewards)
    return found


def with_interval(values: Wins, pairs: Sequence[Pair]) -> str:
    """The mean, and its 95% interval when whole images are drawn with replacement."""
    images = np.unique([pair.image for pair in pairs], return_inverse=True)[1]
    sums, counts = np.bincount(images, values), np.bincount(images)
    drawn = np.random.default_rng(2).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(axis=1) / counts[drawn].sum(axis=1), [0.025, 0.975])
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def report(folder: Path, pairs: Sequence[Pair]) -> None:
    found = model_wins(folder, pairs)
    shorter = wins(np.array([[-len(pair.chosen), -len(pair.rejected)] for pair in pairs], dtype=np.float64))
    print(f"{len(pairs)} held-out pairs of {len({pair.image for pair in pairs})} images")
    print(f"the caption with fewer characters: {with_interval(shorter, pairs)}")
    for (rule, when, shown), own in found.items():
        if shown != "own":
            continue
        shuffled = found[rule, when, "shuffled"]
        figures = {"accuracy": own, "with shuffled images": shuffled}
        figures |= {"lead over shuffled images": own - shuffled, "lead over the shorter caption": own - shorter}
        if when == "after" and (rule, "before", shown) in found:
            figures["gain from DPO"] = own - found[rule, "before", shown]
        print(f"by {rule}, {when} DPO")
        for name, values in figures.items():
            print(f"  {name}: {with_interval(values, pairs)}")


def main(data: Path, scratch: Path) -> None:
    (train, test), folder, started = halves(read_pairs(data)), scratch / "pairs", time.process_time()
    train_and_test(folder, train, test)
    print(f"trained on {len(train)} pairs, and tested, in {(time.process_time() - started) / 60:.1f} core-minutes")
    report(folder, test)

"""The time that `lit-mm compare` takes, and how often its intervals hold the true difference.

The answers are made up, and written by the code that writes a run's.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lit_mm.metrics import build_metrics, scores_of_each, scoring_of
from lit_mm.results import Prediction, Target
from lit_mm.runtime.components import Spec
from lit_mm.samples import Answer, ImageRef, Object
from lit_mm.tools.compare.intervals import Draws, interval
from lit_mm.tools.compare.lines import Line, paired, read_lines
from lit_mm.tools.compare.scores import drawn_scores
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.evaluation.prediction_files import write_predictions

Rng = np.random.Generator
Answered = tuple[Target, Prediction, Prediction]
"""A question, and what each of two models said."""
WORDS = [first + second for first in "bdkmt" for second in ("a", "el", "ino", "urst")]


def target(number: int, image: int, *answers: str, **fields: object) -> Target:
    path = f"{image}.jpg"
    truths = tuple(map(Answer, answers))
    return Target(f"e/{number}", answers=truths, image=path, images=(ImageRef(path),), **fields)


def questions(rng: Rng, images: int, each: int = 4) -> list[Answered]:
    """Each model is good at some images and bad at others, so the questions about one image go together."""
    found = []
    for image in range(images):
        skills = rng.beta([0.6, 0.8], 0.4)
        for _ in range(each):
            said = (Prediction("yes" if rng.random() < skill else "no") for skill in skills)
            found.append((target(len(found), image, "yes", prompt="Is it?"), *said))
    return found


def rare_changes(rng: Rng, images: int) -> list[Answered]:
    """The second model mends 3% of the answers, and changes no other."""
    draws = enumerate(rng.random(images))
    return [
        (target(n, n, "yes"), *(Prediction("yes" if x < share else "no") for share in (0.7, 0.73))) for n, x in draws
    ]


def texts(rng: Rng, images: int) -> list[Answered]:
    """Of 5 to 24 words. The first model gets more of them wrong, and may leave out the last ones."""

    def spoilt(words: Sequence[str], share: float) -> str:
        return " ".join(rng.choice(WORDS) if rng.random() < share else word for word in words)

    found = []
    for number in range(images):
        words, hardness = rng.choice(WORDS, rng.integers(5, 25)).tolist(), rng.random()
        said = spoilt(words[: len(words) - rng.integers(3)], 0.5 * hardness), spoilt(words, 0.4 * hardness)
        found.append((target(number, number, " ".join(words), spoilt(words, 0.3)), *map(Prediction, said)))
    return found


def detections(rng: Rng, images: int, categories: int = 3, guesses: int = 3) -> list[Answered]:
    """Each model finds most of an image's 1 to 6 objects, the second more exactly, and adds `guesses` at random."""

    def placed(category: int, box: np.ndarray, crowd: bool = False) -> Object:
        return Object(f"Kind {category}", tuple(box.round(2).tolist()), crowd=crowd)

    def anywhere(crowd: bool = False) -> Object:
        return placed(rng.integers(categories), np.tile(rng.uniform(0, 300, 2), 2) + np.array([0, 0, 90, 90]), crowd)

    def said(truth: Sequence[Object], error: float) -> Prediction:
        near = [placed(int(item.category[5:]), item.box + rng.normal(0, error, 4)) for item in truth]
        near = near[rng.random() < 0.3 :]
        confidences = [*rng.uniform(0.3, 1, len(near)), *rng.uniform(0, 0.6, guesses)]
        return Prediction("", (*near, *(anywhere() for _ in range(guesses))), confidences=tuple(confidences))

    truths = (tuple(anywhere(rng.random() < 0.1) for _ in range(rng.integers(1, 7))) for _ in range(images))
    return [(target(n, n, objects=truth), said(truth, 7), said(truth, 5)) for n, truth in enumerate(truths)]


def write_runs(folder: Path, answered: Sequence[Answered], metrics: Sequence[Spec], novel: Sequence[str] = ()) -> None:
    """As the runs `a` and `b`."""
    targets, *sides = zip(*answered, strict=True)
    for name, side in zip("ab", sides, strict=True):
        built = build_metrics(metrics, novel)
        rows = enumerate(zip(targets, side, scores_of_each(built, side, targets), strict=True))
        outcomes = [
            Outcome(at, one, len(said.text), 1 + at % 3, said, scores=scores, scoring=scoring_of(built, one))
            for at, (one, said, scores) in rows
        ]
        write_predictions(folder / name, "test", "e", outcomes, step=0)


def coverage(pairs: Sequence[tuple[Line, Line]], score: str, images: int, trials: int) -> float:
    """Takes the pairs for the whole truth, and tests on so many of their images, again and again."""

    def drawn(chosen: Sequence[tuple[Line, Line]], draws: Draws) -> list:
        options = chosen[0][0].scoring.get("map")
        return [drawn_scores(lines, [score], draws, options)[score] for lines in zip(*chosen, strict=True)]

    whole = Draws(np.zeros(len(pairs), int), np.ones((1, 1)), 1)
    first, second = (one.values[0] for one in drawn(pairs, whole))
    by_image: dict[object, list[tuple[Line, Line]]] = {}
    for pair in pairs:
        by_image.setdefault(pair[0].image, []).append(pair)
    groups, rng, held = list(by_image.values()), np.random.default_rng(0), 0
    for _ in range(trials):
        picks = rng.integers(len(groups), size=images)
        chosen = [(number, pair) for number, at in enumerate(picks) for pair in groups[at]]
        draws = Draws.of([number for number, _ in chosen])
        low, high = interval(*drawn([pair for _, pair in chosen], draws), images)
        held += low <= second - first <= high
    return held / trials


def main(data: Path, scratch: Path) -> None:
    cases: dict[str, tuple[Callable[[Rng], list[Answered]], list[str]]] = {
        "100 questions": (lambda rng: questions(rng, 25), ["accuracy"]),
        "100,000 questions": (lambda rng: questions(rng, 25_000), ["accuracy"]),
        "5,000 captions": (lambda rng: texts(rng, 5000), ["cider", "bleu4", "rouge_l"]),
        "5,000 images with 100 boxes of 80 categories": (lambda rng: detections(rng, 5000, 80, 97), ["map"]),
    }
    photos = sorted((data / "coco").rglob("*.jpg"))
    for number in range(25_000):
        (scratch / f"{number}.jpg").symlink_to(photos[number % len(photos)])
    for name, (make, metrics) in cases.items():
        write_runs(scratch, make(np.random.default_rng(0)), metrics)
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", "lit_mm", "compare", "a", "b"], cwd=scratch, check=True, capture_output=True
        )
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        size = (scratch / "b/compare.a.html").stat().st_size
        print(f"{name}: {seconds:.0f} s, {cpu:.0f} s of CPU; a page of {size / 1e6:.1f} MB", flush=True)
    for make, score in (
        (questions, "accuracy"),
        (rare_changes, "accuracy"),
        (texts, "cer"),
        (texts, "bleu4"),
        (texts, "cider"),
        (detections, "map"),
    ):
        write_runs(scratch, make(np.random.default_rng(0), 2000), [score])
        pairs, _ = paired(*(read_lines(scratch / name / "predictions/e.jsonl") for name in "ab"))
        shares = ", ".join(f"{coverage(pairs, score, images, 400):.1%} on {images} images" for images in (20, 100))
        print(f"{score} of {make.__name__}: the interval holds the truth in {shares}", flush=True)

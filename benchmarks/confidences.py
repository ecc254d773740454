"""Compare rules for a box's confidence: python -m benchmarks.confidences CHECKPOINT VAL_ENTRY

Each answer is generated once, and every rule scores the same boxes.
"""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import yaml

from lit_mm import MultimodalDataModule
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.models.recipes import processor_of
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import Prediction, Target
from lit_mm.training.checkpoint.restoring import restore
from lit_mm.training.evaluation.confidences import box_tokens, generated_with_log_probs


class Tokens(NamedTuple):
    """The log-probabilities of a box's tokens, and of those among them that have a digit."""

    all: Sequence[float]
    numbers: Sequence[float]


RULES: dict[str, Callable[[Tokens], float]] = {
    "constant": lambda box: 0.0,
    "geometric mean": lambda box: statistics.fmean(box.all),
    "product": lambda box: sum(box.all),
    "least likely token": lambda box: min(box.all),
    "geometric mean of the numbers": lambda box: statistics.fmean(box.numbers),
    "first number": lambda box: box.numbers[0],
}
"""Each gives the logarithm of a confidence."""


def answers(model: torch.nn.Module, pipeline: Pipeline, name: str) -> Iterator[tuple[Prediction, Target, list[Tokens]]]:
    chat_format = pipeline.chat_format
    for batch in pipeline.eval_loaders("val")[name]:
        options = pipeline.generation_options(name, "val")
        ids, log_probs = generated_with_log_probs(model, **batch.generation_inputs(), **options)
        for row, values, target in zip(ids.tolist(), log_probs.tolist(), batch.targets, strict=True):
            has_digit = [any(map(str.isdigit, chat_format.family.text_of([token]))) for token in row]
            boxes = [
                Tokens(values[place], [values[at] for at in range(place.start, place.stop) if has_digit[at]])
                for place in box_tokens(chat_format, row, target)
            ]
            yield chat_format.read(row, target), target, boxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("entry", help="in YAML, as in {path: data/cells, split: val}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    restored = restore(arguments.checkpoint)
    pipeline = MultimodalDataModule.load_from_checkpoint(
        arguments.checkpoint,
        val={"boxes": yaml.safe_load(arguments.entry)},
        test={},
        processor=processor_of(restored.recipe),
        num_workers=0,
    ).pipeline
    found = list(answers(restored.model, pipeline, "boxes"))
    print(f"{sum(len(boxes) for *_, boxes in found)} boxes in {len(found)} answers")
    for name, rule in RULES.items():
        scored = [replace(said, confidences=tuple(math.exp(rule(box)) for box in boxes)) for said, _, boxes in found]
        scores = MeanAveragePrecision()(scored, [target for _, target, _ in found])
        print(f"{name:32} map {scores['map']:.3f}   map_50 {scores['map_50']:.3f}")


if __name__ == "__main__":
    main()

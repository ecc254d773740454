"""Write a prediction's answers in the format that the user has chosen."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress, groupby
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_mm.batches.boxes import SURE
from lit_mm.errors import ConfigError, DataError, warn
from lit_mm.models.detector import classes_of, numbers_in
from lit_mm.pipeline.datasets import Dataset
from lit_mm.results import Prediction
from lit_mm.runtime.console import short_path, show
from lit_mm.samples import Size
from lit_mm.sources.images import is_image_or_pdf
from lit_mm.tools.predict import labels, tables
from lit_mm.tools.predict.destination import Destination
from lit_mm.training.detector_module import DetectorModule
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.evaluation.prediction_files import line_of, plain_number, write_lines

_TABLES = {"csv": tables.write_csv, "xlsx": tables.write_workbook}
_LABELS = {"coco": labels.write_coco, "yolo": labels.write_yolo, "label_studio": labels.write_label_studio}


def confidence_in(said: Prediction) -> float:
    """Of a list of guesses: 1, less the wrong decisions to expect for each object to expect."""
    if said.confidence is not None:
        return said.confidence
    return 1 - sum(min(sure, 1 - sure) for sure in said.confidences) / max(1, sum(said.confidences))


def _warn_of_unlisted_images(dataset: Dataset) -> None:
    """Those in folders of their own, or beside records that bring questions."""
    unlisted = sum(count for name, count in dataset.index.summary.unused_files.items() if is_image_or_pdf(name))
    if unlisted and dataset.format != "imagefolder":
        warn(
            f"{dataset.label}: it is read as {dataset.format}, whose records leave out {unlisted:,} of its images. "
            "Those get no answer. To ask about every image, add data.format=imagefolder."
        )


class WriteAnswers(Callback):
    """For a run in `mode=predict`, whose journal it reads before the run removes that."""

    def __init__(self, out: str, format: str, min_confidence: float | None, learnt: Sequence[str]) -> None:
        """`learnt` are the categories of the checkpoint."""
        self._destination, self._format = Destination(Path(out), format == "yolo"), format
        self._min_confidence, self._learnt = min_confidence, learnt

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._module, self._entries = pl_module, pl_module.data.pipeline.entries["predict"]
        self._is_detector = isinstance(pl_module, DetectorModule)
        for entry in self._entries.values():
            _warn_of_unlisted_images(entry.dataset)
        for entry in self._entries.values() if self._format in _LABELS else ():
            if not entry.producer.setup.traits.finds_objects:
                task = entry.producer.setup.task_name
                raise ConfigError(f"--format {self._format} holds lists of boxes, and the task {task} gives none.")
            if not self._classes():
                raise ConfigError('labels need their categories, as in "data.categories=[cat,dog]".')
            for visit in entry.dataset.probes(first_too=True):
                labels.check_is_a_file(visit.sample.image)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        scores = Counter[str]()
        for name in self._entries:
            own = {key.rpartition("/")[2]: value for key, value in pl_module.results.items() if f"/{name}/" in key}
            scores.update(own | {"cut": round(own.get("reached_max_new_tokens", 0) * own["samples"])})
        if not scores["samples"]:
            raise DataError(f"none of the {scores['bad_samples']:,} samples could be read, so nothing is written.")
        with self._destination.writing() as draft:
            if self._format in _LABELS:
                with labels.ranked(self._labelled()) as images:
                    _LABELS[self._format](draft, self._destination.path, images, self._classes())
            elif self._format in _TABLES:
                _TABLES[self._format](draft, self._lines)
            else:
                write_lines(draft, self._lines())
        show(f"Wrote {short_path(self._destination.path)}, with the answers for {scores['samples']:,} samples.")
        if scores["bad_samples"]:
            fate = "are left out" if self._format in _LABELS else "have an `error`"
            warn(f"{scores['bad_samples']:,} more could not be read, and {fate}.")
        if scores["cut"]:
            warn(f"{scores['cut']:,} answers were cut off, and have the confidence 0. Raise data.max_new_tokens.")

    def _classes(self) -> list[str]:
        """By class number."""
        asked = [name for entry in self._entries.values() for name in entry.producer.setup.task.categories]
        if self._is_detector and not self._module.recipe.reads_names:
            return classes_of(self._module.model)
        new = {name for name, number in zip(asked, numbers_in(self._learnt, asked), strict=True) if number < 0}
        return [*self._learnt, *sorted(new)]

    def _kept(self, outcome: Outcome) -> Outcome:
        """With its confidence, and without the boxes that are too unsure. A language model writes no mere guesses."""
        if (said := outcome.prediction) is None:
            return outcome
        least = SURE * self._is_detector if self._min_confidence is None else self._min_confidence
        is_kept = [sure >= least for sure in said.confidences or [1.0] * len(said.objects)]
        objects, confidences = tuple(compress(said.objects, is_kept)), tuple(compress(said.confidences, is_kept))
        said = replace(said, objects=objects, confidences=confidences, confidence=confidence_in(said))
        return replace(outcome, prediction=said)

    def _lines(self) -> Iterator[dict[str, Any]]:
        return (line_of(self._kept(outcome)) for found in self._module.outcomes.values() for outcome in found)

    def _labelled(self) -> Iterator[labels.Labelled]:
        classes, invented = self._classes(), Counter[str]()
        number_of = cache(lambda category: numbers_in(classes, [category])[0])
        for name, entry in self._entries.items():
            for order, answers in self._answers_by_image(name, entry.dataset):
                labels.check_is_a_file(image := entry.dataset[order].image)
                invented.update(item.category for said in answers for item in said.objects)
                found = [label for said in answers for label in _labels_of(said, number_of, image.size)]
                confidence = plain_number(min(map(confidence_in, answers))) or 0.0
                yield labels.Labelled(image.path, image.name or Path(image.path).name, image.size, confidence, found)
        if dropped := {name: count for name, count in invented.items() if number_of(name) < 0}:
            example = max(dropped, key=dropped.__getitem__)
            warn(f"{sum(dropped.values()):,} boxes are left out, as their label is no category, such as {example!r}.")

    def _answers_by_image(self, name: str, dataset: Dataset) -> Iterator[tuple[int, Sequence[Prediction]]]:
        """An image may have had several questions. With a bad one, its labels would not be complete."""
        for _, group in groupby(self._module.outcomes[name], lambda outcome: dataset.rows[outcome.order]):
            outcomes = list(map(self._kept, group))
            if len(answers := [item.prediction for item in outcomes if item.prediction]) == len(outcomes):
                yield outcomes[0].order, answers


def _labels_of(said: Prediction, number_of: Callable[[str], int], size: Size) -> Iterator[labels.Label]:
    """Within the image, as labelling tools refuse others."""
    for item, confidence in zip(said.objects, said.confidences or [1.0] * len(said.objects), strict=True):
        x0, y0, x1, y1 = _within(item.box or (0, 0, 0, 0), size)
        if (number := number_of(item.category)) >= 0 and x0 < x1 and y0 < y1:
            quad = item.quad and _within(item.quad, size)
            yield labels.Label(number, (x0, y0, x1, y1), quad, plain_number(confidence) or 0.0)


def _within(coordinates: Sequence[float], size: Size) -> list[float]:
    return [round(min(max(value, 0), size[at % 2]), 2) for at, value in enumerate(coordinates)]

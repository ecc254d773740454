"""Write the predictions of each evaluation, and show the first of each validation to TensorBoard and W&B.

Those are pictures, with the truth beside the prediction.
"""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image, ImageDraw
from torch.distributed.fsdp import FSDPModule

from lit_mm.errors import BadSample
from lit_mm.pipeline.datasets import Dataset
from lit_mm.pipeline.worker_batches import evaluation_batch
from lit_mm.results import Prediction
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.samples import ImageRef, Sample
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.evaluation.prediction_files import only_warning
from lit_mm.vision.drawing import font_of, marked, upright, wrapped

_ANSWERED = 8
"""Of a val entry whose task has no metric, so many samples get a prediction all the same."""
_ANSWER_TOKENS = 128
"""Those predictions end here unless the entry sets a limit, as every validation waits for them."""
TRUE, PREDICTED = (0, 140, 60), (220, 30, 30)
SIDE, MARGIN = 384, 8
"""In pixels: the longer side of an image, and the space around it."""
_PICTURES = 4
_FONT_SIZE, _LINE_HEIGHT, _CHARACTERS_PER_LINE, _LINES = 13, 17, 48, 8


class KeepPredictions(Callback):
    """For a `VisionLanguageModule`, which makes a new one for each call of its trainer."""

    def __init__(self) -> None:
        self._loaded_step: int | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # Lightning then takes the weights, and not their step.
            self._loaded_step = checkpoint.get("global_step")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        outcomes = {name: _with_first_answers(trainer, pl_module, name) for name in pl_module.outcomes}
        with only_warning() if trainer.state.fn == "fit" else nullcontext():
            self._write("val", trainer, pl_module, outcomes)
        for name, found in outcomes.items() if trainer.is_global_zero else ():
            dataset = pl_module.data.pipeline.entry(name, "val").dataset
            log_pictures(trainer.loggers, dataset, found, self._step(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("test", trainer, pl_module, pl_module.outcomes)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("predict", trainer, pl_module, pl_module.outcomes)

    def _write(self, stage: str, trainer: Trainer, pl_module: Any, outcomes: Mapping[str, Iterable[Outcome]]) -> None:
        if trainer.is_global_zero:
            pl_module.evaluation(stage).write(Path(trainer.default_root_dir), outcomes, self._step(trainer))

    def _step(self, trainer: Trainer) -> int:
        return trainer.global_step if self._loaded_step is None else self._loaded_step


def _with_first_answers(trainer: Trainer, pl_module: Any, name: str) -> list[Outcome]:
    """A val entry's outcomes, with predictions that are made only to be looked at. All ranks must call it."""
    pipeline, model, outcomes = pl_module.data.pipeline, pl_module.model, pl_module.outcomes[name]
    evaluation, entry = pl_module.evaluation("val"), pipeline.entry(name, "val")
    if entry.dataset.config.metrics is not None or evaluation.generates(name):
        return outcomes
    batching = pl_module.eval_batching("val", name)
    rows = batching.rows if batching else pipeline.options.eval_rows
    most_tokens = None if entry.dataset.config.max_new_tokens else _ANSWER_TOKENS
    first = [item.order for item in outcomes[:_ANSWERED] if item.error is None]
    own: dict[int, Prediction] = {}
    # A rank without samples takes its turn with a filler, as those of a sharded model must generate together.
    for turn in range(0, len(first), rows * trainer.world_size):
        start = turn + rows * trainer.global_rank
        batch = evaluation_batch(entry, first[start : start + rows], trainer.world_size).to(pl_module.device)
        with trainer.precision_plugin.val_step_context(), pl_module.features.used_for(batch, training=False):
            predictions = evaluation.predictions(model, name, batch, most_tokens)
        own.update(zip(batch.numbers, predictions, strict=False))
    if isinstance(model, FSDPModule):
        model.reshard()
    answers = {number: said for part in from_each_rank(own) for number, said in part.items()}
    return [replace(item, prediction=answers.get(item.order)) for item in outcomes]


def log_pictures(loggers: Sequence[Logger], dataset: Dataset, outcomes: Sequence[Outcome], step: int) -> None:
    """The words also go as text, whole and in any script."""
    if not any(isinstance(logger, TensorBoardLogger | WandbLogger) for logger in loggers):
        return
    for number, outcome in enumerate(outcomes[:_PICTURES]):
        if outcome.error is not None:
            continue
        try:
            picture = picture_of(dataset[outcome.order], outcome)
        except BadSample:  # An image that the task did not show, and so nothing has read.
            picture = side_by_side(None, outcome)
        tag, words = f"val/{dataset.name}/sample_{number}", "\n".join(_texts(outcome))
        for logger in loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(tag, np.asarray(picture), step, dataformats="HWC")
                logger.experiment.add_text(tag, textwrap.indent(words, "    "), step)  # Else it is read as Markdown.
            elif isinstance(logger, WandbLogger):
                logger.log_image(tag, [picture], step, caption=[words])


def picture_of(sample: Sample, outcome: Outcome) -> Image.Image:
    """Of several images the first is shown, without predicted places: those are in the frame of the last."""
    if outcome.prediction and len(sample.images) + len(sample.videos) > 1:
        outcome = replace(outcome, prediction=Prediction(outcome.prediction.text))
    return side_by_side(next(iter(sample.images), None), outcome)


def _texts(outcome: Outcome) -> tuple[str, str, str]:
    target, prediction = outcome.target, outcome.prediction
    loss = f" (loss {outcome.loss / outcome.tokens:.3f})" if outcome.tokens else ""
    return (
        f"{target.key}{loss}: {target.prompt}",
        "Truth: " + " | ".join(answer.text for answer in target.answers),
        f"Prediction: {prediction.text}" if prediction else "No prediction was generated.",
    )


def side_by_side(image: ImageRef | None, outcome: Outcome) -> Image.Image:
    """The images are at the top, so that they stay in place from one validation to the next."""
    font = font_of(_FONT_SIZE)
    panels = _panels(image, outcome) if image else []
    asked, truth, said = _texts(outcome)
    top = MARGIN + (panels[0].height + MARGIN if panels else 0)
    heading = wrapped(asked, 2 * _CHARACTERS_PER_LINE, _LINES // 2)
    below = top + len(heading) * _LINE_HEIGHT + MARGIN
    picture = Image.new("RGB", (2 * SIDE + 3 * MARGIN, below + _LINES * _LINE_HEIGHT + MARGIN), "white")
    left, right = MARGIN, SIDE + 2 * MARGIN
    for panel, x in zip(panels, (left, right), strict=False):
        picture.paste(panel, (x, MARGIN))
    pen = ImageDraw.Draw(picture)
    for lines, x, y, colour in (
        (heading, left, top, (0, 0, 0)),
        (wrapped(truth, _CHARACTERS_PER_LINE, _LINES), left, below, TRUE),
        (wrapped(said, _CHARACTERS_PER_LINE, _LINES), right, below, PREDICTED),
    ):
        for number, line in enumerate(lines):
            pen.text((x, y + number * _LINE_HEIGHT), line, colour, font)
    return picture


def _panels(image: ImageRef, outcome: Outcome) -> list[Image.Image]:
    scale = SIDE / max(image.size)
    plain, prediction = upright(image, scale), outcome.prediction or Prediction("")
    return [
        marked(plain, outcome.target.objects, (), TRUE, scale),
        marked(plain, prediction.objects, prediction.points, PREDICTED, scale),
    ]

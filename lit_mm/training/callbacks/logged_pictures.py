"""A val entry's first samples as pictures for TensorBoard and W&B, with the truth beside the prediction."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image, ImageDraw

from lit_mm.errors import BadSample
from lit_mm.pipeline.datasets import Dataset
from lit_mm.results import Prediction
from lit_mm.samples import ImageRef, Sample
from lit_mm.training.evaluation.scoring import Outcome
from lit_mm.vision.drawing import font_of, marked, upright, wrapped

TRUE, PREDICTED = (0, 140, 60), (220, 30, 30)
SIDE, MARGIN = 384, 8
"""In pixels: the longer side of an image, and the space around it."""
_PICTURES = 4
_FONT_SIZE, _LINE_HEIGHT, _CHARACTERS_PER_LINE, _LINES = 13, 17, 48, 8


def log_pictures(loggers: Sequence[Logger], dataset: Dataset, outcomes: Sequence[Outcome], step: int) -> None:
    """The words also go as text, whole and in any script."""
    if not any(isinstance(logger, TensorBoardLogger | WandbLogger) for logger in loggers):
        return
    by_key = {outcome.target.key: outcome for outcome in outcomes if outcome.error is None}
    for number in range(min(_PICTURES, len(dataset))):
        if (outcome := by_key.get(dataset.key(number))) is None:
            continue
        try:
            picture = picture_of(dataset[number], outcome)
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

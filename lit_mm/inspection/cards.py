"""A batch taken apart again into what a person can look at. Everything comes from the batch, not from its sources."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.batching import IGNORE, Batch
from lit_mm.encoding.language import Language
from lit_mm.entries.overview import readable
from lit_mm.layout.batch import LayoutBatch
from lit_mm.samples import Polygon, Size, corners
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.tiling import Tiling


@dataclass
class Figure:
    source: str
    """A data URL."""
    size: Size
    grid: tuple[int, int] = (1, 1)
    reference: bool = False
    shapes: list[tuple[str, Polygon]] = field(default_factory=list)


@dataclass
class Card:
    key: str
    task: str
    step: int
    figures: list[Figure]
    spans: list[tuple[str, bool]]
    """Text, and whether it carries a loss."""
    tokens: int = 0
    supervised: int = 0
    truncated: bool = False

    @property
    def entry(self) -> str:
        return self.key.partition("/")[0]


def _figure(pixels: Pixels, **more: Any) -> Figure:
    image, saved = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    size = image.size
    image.thumbnail((640, 640))
    image.save(saved, "JPEG", quality=85)
    return Figure("data:image/jpeg;base64," + base64.b64encode(saved.getvalue()).decode(), size, **more)


def _joined(tiles: Sequence[Pixels], tiling: Tiling) -> Figure:
    rows = [np.hstack(tiles[row * tiling.columns : (row + 1) * tiling.columns]) for row in range(tiling.rows)]
    return _figure(np.vstack(rows), grid=(tiling.columns, tiling.rows), reference=tiling.crop)


def conversation_cards(batch: Batch, step: int, language: Language) -> Iterator[Card]:
    tiles = iter([] if batch.images is None else batch.layout.unstack(batch.images, batch.tilings))
    tilings = iter(batch.tilings)
    for row, keys in enumerate(batch.keys):
        ends = np.cumsum(batch.lengths[row]).tolist()
        for key, task, start, end in zip(keys, batch.tasks[row], [0, *ends], ends, strict=False):
            ids, counted = batch.input_ids[row, start:end].tolist(), (batch.labels[row, start:end] != IGNORE).tolist()
            figures, image_tokens = [], ids.count(language.image_id)
            while image_tokens > 0:
                tiling = next(tilings)
                figures.append(_joined(list(islice(tiles, tiling.count)), tiling))
                image_tokens -= sum(language.family.image_text(tiling).repeats)
            runs = [
                (loss, [n for n, _ in run])
                for loss, run in groupby(zip(ids, counted, strict=True), lambda pair: pair[1])
            ]
            if main := [figure for figure in figures if not figure.reference]:
                for loss, run in runs:
                    text = language.tokenizer.decode(run).replace(language.encoder().end_text, "")
                    main[-1].shapes += [
                        (label * loss, _outline(shape)) for label, shape in language.codec.parse(text, main[-1].size)[0]
                    ]
            spans = [(readable(language.tokenizer, run), loss) for loss, run in runs]
            yield Card(key, task, step, figures, spans, len(ids), sum(counted), key in batch.truncated)


def _outline(shape: Polygon) -> Polygon:
    return corners((shape[0], shape[1], shape[2], shape[3])) if len(shape) == 4 else shape


def _stretched(image: torch.Tensor) -> Pixels:
    """Whatever mean and deviation it was normalised with."""
    return ((image - image.min()) / (image.max() - image.min() + 1e-9) * 255).byte().permute(1, 2, 0).numpy()


def layout_cards(batch: LayoutBatch, step: int) -> Iterator[Card]:
    for row, ((key,), names) in enumerate(zip(batch.keys, batch.categories, strict=True)):
        quads = (batch.obbox[row] * batch.image.shape[-1]).tolist()
        figures = [_figure(_stretched(batch.image[row]), shapes=list(zip(names, map(tuple, quads), strict=True)))]
        figures += [_figure(_stretched(crop), reference=True) for crop in batch.instances[row][: min(len(names), 12)]]
        yield Card(key, "layout", step, figures, [(batch.caption[row], False)])

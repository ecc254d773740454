"""A conversation batch taken apart again, for the first-batch print and for the preview's cards."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.batches.cards import Card, Figure
from lit_mm.families.chat_format import ChatFormat
from lit_mm.samples import Polygon, corners
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling


def readable(chat_format: ChatFormat, ids: Sequence[int]) -> str:
    """The decoded ids, with a run of one token shortened to `<image>..x64`."""
    text_of, text, plain = chat_format.family.text_of, "", []
    for token, run in groupby([*ids, None]):
        count = len(list(run))
        if token is not None and count < 4:
            plain += [token] * count
            continue
        text += text_of(plain)
        plain = []
        if token is not None:
            text += f"{text_of([token])}..x{count}"
    return text


def conversation_cards(batch: Batch, chat_format: ChatFormat) -> Iterator[Card]:
    tiles = iter([] if batch.images is None else batch.layout.unstack(batch.images, batch.tilings))
    tilings = iter(batch.tilings)
    for row, keys in enumerate(batch.keys):
        ends = np.cumsum(batch.lengths[row]).tolist()
        for key, task, start, end in zip(keys, batch.tasks[row], [0, *ends], ends, strict=False):
            ids, counted = batch.input_ids[row, start:end].tolist(), (batch.labels[row, start:end] != IGNORE).tolist()
            figures, image_tokens = [], sum(map(ids.count, {chat_format.image_id, chat_format.video_id}))
            while image_tokens > 0:
                tiling = next(tilings)
                own = list(islice(tiles, tiling.count))
                figures += [_joined([frame], tiling) for frame in own] if tiling.timing else [_joined(own, tiling)]
                image_tokens -= sum(chat_format.family.media_text(tiling).repeats)
            by_loss = groupby(zip(ids, counted, strict=True), lambda pair: pair[1])
            runs = [(loss, [token for token, _ in run]) for loss, run in by_loss]
            if main := [figure for figure in figures if not figure.reference]:
                for loss, run in runs:
                    text = chat_format.family.text_of(run).replace(chat_format.encoder().end_text, "")
                    shapes, _ = chat_format.codec.parse(text, main[-1].size)
                    main[-1].shapes += [(label * loss, _outline(shape)) for label, shape in shapes]
            spans = [(readable(chat_format, run), loss) for loss, run in runs]
            padding = batch.input_ids.shape[1] - end if end == ends[-1] else 0
            yield Card(key, task, figures, spans, len(ids), sum(counted), padding, key in batch.truncated)


def _joined(tiles: Sequence[Pixels], tiling: Tiling) -> Figure:
    rows = [np.hstack(tiles[row * tiling.columns : (row + 1) * tiling.columns]) for row in range(tiling.rows)]
    down, across = tiling.canvas_in_grid
    xs = [column * tiling.tile[0] - across.start for column in range(1, tiling.columns)]
    ys = [row * tiling.tile[1] - down.start for row in range(1, tiling.rows)]
    return Figure.of(np.vstack(rows)[down, across], (xs, ys), tiling.crop)


def _outline(shape: Polygon) -> Polygon:
    return corners((shape[0], shape[1], shape[2], shape[3])) if len(shape) == 4 else shape

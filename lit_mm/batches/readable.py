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

_PRINTED_ROWS = 4


def readable(chat_format: ChatFormat, ids: Sequence[int]) -> str:
    """The decoded ids, with a run of one token shortened to `<image>..x64`, and -100 shown as `_`."""
    text_of, text, plain = chat_format.family.text_of, "", []
    for token, run in groupby([*ids, None]):
        count = len(list(run))
        if token is not None and token != IGNORE and count < 4:
            plain += [token] * count
            continue
        text += text_of(plain)
        plain = []
        if token is not None:
            text += ("_" if token == IGNORE else text_of([token])) + (f"..x{count}" if count > 1 else "")
    return text


def describe_batch(batch: Batch, chat_format: ChatFormat) -> str:
    count, length = batch.input_ids.shape
    tiles = int(batch.num_tiles.sum())
    lines = [f"First training batch: {count} rows of {length} tokens, {tiles} tiles. `_` carries no loss."]
    rows = zip(batch.keys, batch.input_ids.tolist(), batch.labels.tolist(), strict=True)
    for keys, ids, labels in islice(rows, _PRINTED_ROWS):
        lines += [
            " ".join(keys),
            f"  inputs: {readable(chat_format, ids)!r}",
            f"  labels: {readable(chat_format, labels)!r}",
        ]
    return "\n".join(lines)


def describe_pairs(chosen: Batch, rejected: Batch, chat_format: ChatFormat) -> str:
    pairs, tiles = sum(map(len, chosen.keys)), int(chosen.num_tiles.sum())
    lines = [f"First training batch: {pairs} pairs, {tiles} tiles. `_` carries no loss."]
    for row, keys in enumerate(chosen.keys[:_PRINTED_ROWS]):
        shown = {"inputs": chosen.input_ids, "chosen": chosen.labels, "rejected": rejected.labels}
        lines.append(" ".join(keys))
        lines += [f"  {name}: {readable(chat_format, ids[row].tolist())!r}" for name, ids in shown.items()]
    return "\n".join(lines)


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

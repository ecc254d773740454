"""A conversation batch taken apart again, for the first-batch print and for the preview's cards."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.batches.cards import Card, Figure
from lit_mm.families.chat_format import ChatFormat
from lit_mm.samples import Polygon, corners
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

_GUTTER = len("rejected | ")
_MOST_LINES, _FEWEST_LINES, _FEWEST_COLUMNS = 20, 10, 40
_GAP = "... "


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


def _runs(batch: Batch, row: int, number: int) -> list[tuple[bool, list[int]]]:
    """The ids of a row's sample, in runs that all carry a loss or all carry none."""
    start, end = [0, *accumulate(batch.lengths[row])][number : number + 2]
    tokens = zip(batch.input_ids[row, start:end].tolist(), batch.labels[row, start:end].tolist(), strict=True)
    by_loss = groupby(tokens, lambda pair: pair[1] != IGNORE)
    return [(has_loss, [token for token, _ in run]) for has_loss, run in by_loss]


def conversation_cards(batch: Batch, chat_format: ChatFormat) -> Iterator[Card]:
    tiles = iter([] if batch.images is None else batch.layout.unstack(batch.images, batch.tilings))
    tilings = iter(batch.tilings)
    for row, keys in enumerate(batch.keys):
        for number, (key, task) in enumerate(zip(keys, batch.tasks[row], strict=True)):
            runs = _runs(batch, row, number)
            ids, supervised = [token for _, run in runs for token in run], sum(len(run) for loss, run in runs if loss)
            figures, image_tokens = [], sum(map(ids.count, {chat_format.image_id, chat_format.video_id}))
            while image_tokens > 0:
                tiling = next(tilings)
                own = list(islice(tiles, tiling.count))
                figures += [_joined([frame], tiling) for frame in own] if tiling.timing else [_joined(own, tiling)]
                image_tokens -= sum(chat_format.family.media_text(tiling).repeats)
            if main := [figure for figure in figures if not figure.reference]:
                for loss, run in runs:
                    text = chat_format.family.text_of(run).replace(chat_format.encoder().end_text, "")
                    shapes, _ = chat_format.codec.parse(text, main[-1].size)
                    main[-1].shapes += [(label * loss, _outline(shape)) for label, shape in shapes]
            spans = [(readable(chat_format, run), loss) for loss, run in runs]
            padding = batch.input_ids.shape[1] - sum(batch.lengths[row]) if number == len(keys) - 1 else 0
            yield Card(key, task, figures, spans, len(ids), supervised, padding, key in batch.truncated)


def _joined(tiles: Sequence[Pixels], tiling: Tiling) -> Figure:
    rows = [np.hstack(tiles[row * tiling.columns : (row + 1) * tiling.columns]) for row in range(tiling.rows)]
    down, across = tiling.canvas_in_grid
    xs = [column * tiling.tile[0] - across.start for column in range(1, tiling.columns)]
    ys = [row * tiling.tile[1] - down.start for row in range(1, tiling.rows)]
    return Figure.of(np.vstack(rows)[down, across], (xs, ys), tiling.crop)


def _outline(shape: Polygon) -> Polygon:
    return corners((shape[0], shape[1], shape[2], shape[3])) if len(shape) == 4 else shape


class _Span(NamedTuple):
    """Tokens in a row that all carry a loss, or all carry none."""

    label: str
    text: str


class _Sample(NamedTuple):
    key: str
    parts: Sequence[Sequence[_Span]]
    """The whole conversation, and for a pair also its rejected end."""


def describe_batch(batch: Batch, chat_format: ChatFormat, screen: os.terminal_size) -> str:
    """A few samples on one screen, with the tokens that carry a loss set apart."""
    rows, length = batch.input_ids.shape
    counts = _counted(sum(map(len, batch.keys)), "sample"), _counted(rows, "row"), _tiles(batch)
    samples = (_Sample(key, [_spans(batch, key_at, chat_format, "loss")]) for key, key_at in _places(batch))
    return _fitted(
        "First training batch: {} in {} of {length} tokens, {}.".format(*counts, length=length), samples, screen
    )


def describe_pairs(chosen: Batch, rejected: Batch, chat_format: ChatFormat, screen: os.terminal_size) -> str:
    def pair(key: str, place: tuple[int, int]) -> _Sample:
        first, second = _spans(chosen, place, chat_format, "chosen"), _spans(rejected, place, chat_format, "rejected")
        has_shared_prompt = len(second) > 1 and first[0] == second[0]
        return _Sample(key, [first, second[has_shared_prompt:]])

    title = f"First training batch: {_counted(sum(map(len, chosen.keys)), 'pair')}, {_tiles(chosen)}."
    return _fitted(title, (pair(key, place) for key, place in _places(chosen)), screen)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _tiles(batch: Batch) -> str:
    return _counted(int(batch.num_tiles.sum()), "image tile")


def _places(batch: Batch) -> list[tuple[str, tuple[int, int]]]:
    """Each sample's key, with its row and its number in that row. The first of each entry comes before the others."""
    places = [(key, (row, number)) for row, keys in enumerate(batch.keys) for number, key in enumerate(keys)]
    firsts = {place[0].partition("/")[0]: place for place in reversed(places)}.values()
    return sorted(places, key=lambda place: place not in firsts)


def _spans(batch: Batch, place: tuple[int, int], chat_format: ChatFormat, label: str) -> list[_Span]:
    return [
        _Span(label if has_loss else "no loss", _on_one_line(readable(chat_format, ids)))
        for has_loss, ids in _runs(batch, *place)
    ]


def _on_one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _fitted(title: str, samples: Iterable[_Sample], screen: os.terminal_size) -> str:
    """As many samples as there is room for. The first is shortened further until it fits."""
    width = max(screen.columns - 1, _FEWEST_COLUMNS)
    height = min(max(screen.lines - 4, _FEWEST_LINES), _MOST_LINES)
    lines = _wrapped(title, width, 2)
    for number, sample in enumerate(samples):
        forms = [_lines(sample, width, *limits) for limits in ((3, 7), (2, 5), (1, 3))[: 1 if number else None]]
        shown = next((form for form in forms if len(lines) + len(form) <= height), None)
        if shown is None and number:
            break
        lines += shown or forms[-1]
    return "\n".join(lines)


def _lines(sample: _Sample, width: int, lines_per_span: int, most_spans: int) -> list[str]:
    lines = _wrapped(_on_one_line(sample.key), width, 1)
    for part in sample.parts:
        for span in _ends(part, most_spans):
            texts = _wrapped(span.text, width - _GUTTER, lines_per_span)
            lines += [f"{'' if at else span.label:>{_GUTTER - 3}} | {text}" for at, text in enumerate(texts)]
    return lines


def _ends(spans: Sequence[_Span], most: int) -> Iterator[_Span]:
    """Of a long chat: its first prompt and answer, and its last spans."""
    if len(spans) <= most:
        yield from spans
        return
    last = spans[len(spans) - (most - 3) :]
    yield from spans[:2]
    yield _Span("", f"({len(spans) - 2 - len(last)} more parts)")
    yield from last


def _wrapped(text: str, width: int, most_lines: int) -> list[str]:
    """A text that is too long loses its middle, because its two ends show where the loss starts and stops."""
    lines: list[str] = []
    while cell_len(text) > width and len(lines) < most_lines - 1:
        lines.append(_start(text, width))
        text = text[len(lines[-1]) :]
    if cell_len(text) <= width:
        return [*lines, text]
    start = "" if lines else _start(text, width // 3) + " "
    end = _start(text[::-1], width - cell_len(start + _GAP))[::-1]
    return [*lines, start + _GAP + end]


def _start(text: str, width: int) -> str:
    """Chinese and Japanese characters are two columns wide."""
    start = set_cell_size(text, width)
    return start if text.startswith(start) else start[:-1]

"""A review as one HTML page that needs no other file and stays under 20 MB.

Each part has a limit, and is filled from the worst sample down: rows (key, loss and scores), then details (texts,
tokens and boxes), then pictures, which get all that the others leave.
"""

import base64
import hashlib
import io
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lit_mm.batches.cards import LONGEST_SIDE, Figure
from lit_mm.errors import LitMMError
from lit_mm.runtime.cache import write_text
from lit_mm.samples import ImageRef, Size
from lit_mm.sources.headers import sized
from lit_mm.tools.review import page_data
from lit_mm.tools.review.page_data import BoxRanks, Json, a_few, as_json, number
from lit_mm.tools.review.records import Review, ReviewedEntry, ReviewedSample, Spike
from lit_mm.tools.templates import fill
from lit_mm.vision.decoding import decode
from lit_mm.vision.drawing import upright

_PAGE_BYTES = 19_500_000
"""Leaves room for the scripts, and for the lists that say which sample has which picture."""
_ROW_BYTES = 5_000_000
_DETAIL_BYTES = 3_000_000
_UNPACKED_DETAIL_BYTES = 30_000_000
_SPIKE_TEXT_BYTES = 500_000
_SPIKE_PICTURE_BYTES = 2_000_000
_SPIKE_PICTURE_SHARE = 20_000
_SURE_PICTURES = 300
"""The room for pictures is shared out so that this many samples have theirs."""
_FINE_PICTURES = 30
"""So many of the very worst get three shares."""
_MOST_PICTURES = 1000
"""More would only make the page slow to write."""
_GOOD_QUALITY, _LEAST_QUALITY = 70, 15
_FINE_QUALITY = 95
"""For tiny images, which the page magnifies together with their flaws."""
_LEAST_SIDE = 224


class _Place(NamedTuple):
    rank: int
    entry: int
    sample: ReviewedSample


class Pictures:
    """Collects pictures until they fill `room` bytes. An image that several samples show is held once."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.held: list[Json] = []
        self._numbers: dict[ImageRef | str, int] = {}

    def add(self, images: Sequence[ImageRef | Figure], share: int) -> list[int] | None:
        """Their places in `held`, or None if there is no room. Together they get about `share` bytes."""
        numbers = []
        for image in (taken := a_few(images)):
            identity = image.source if isinstance(image, Figure) else image
            if identity not in self._numbers:
                picture = _picture(image, share // len(taken))
                if (size := len(as_json(picture).encode()) + 1) > self.room:
                    return None
                self.room -= size
                self._numbers[identity] = len(self.held)
                self.held.append(picture)
            numbers.append(self._numbers[identity])
        return numbers


def write_page(review: Review, path: Path) -> None:
    box_ranks = [page_data.ranked_boxes(entry) for entry in review.entries]
    names = [page_data.score_names(entry) for entry in review.entries]
    places = _worst_first(review.entries)
    all_rows = (page_data.sample_row(place.entry, place.sample, names[place.entry]) for place in places)
    rows = list(_within(_ROW_BYTES, all_rows))
    details, detailed = _packed_details(review.entries, places[: len(rows)], box_ranks)
    pictures = Pictures(_SPIKE_PICTURE_BYTES)
    excluded = {entry.exclude_setting: entry.excluded for entry in review.entries if entry.exclude_setting}
    data: Json = {
        "entries": list(map(page_data.entry_data, review.entries, box_ranks)),
        "excluded": {**excluded, **review.exclusions},
        "curves": [page_data.curve_data(curve) for curve in review.curves],
        "spikes": _spikes(review.spikes, pictures),
        "rows": rows,
    }
    text = as_json(data).encode()
    pictures.room = _PAGE_BYTES - len(text) - len(details) - (_SPIKE_PICTURE_BYTES - pictures.room)
    data["picturesOfRows"] = _add_pictures(places[:detailed], pictures)
    data["identity"] = hashlib.sha256(text).hexdigest()[:16]
    parts = {"data": as_json(data), "details": details, "pictures": as_json(pictures.held)}
    write_text(path, fill("review/page.html", review=review, **parts))


def _worst_first(entries: Sequence[ReviewedEntry]) -> list[_Place]:
    """The entries take turns, as one's badness cannot be compared with another's."""
    places = (
        _Place(rank, which, sample) for which, entry in enumerate(entries) for rank, sample in enumerate(entry.samples)
    )
    return sorted(places, key=lambda place: (place.rank, place.entry))


def _within(room: int, values: Iterable[object]) -> Iterator[object]:
    """The first values, as many as fit into `room` bytes of JSON."""
    for value in values:
        room -= len(as_json(value).encode()) + 1
        if room < 0:
            return
        yield value


def _packed_details(
    entries: Sequence[ReviewedEntry], places: Sequence[_Place], box_ranks: Sequence[BoxRanks]
) -> tuple[str, int]:
    """A line of JSON for each of the first samples, compressed and in base64; and the number of lines."""
    packer, packed, unpacked, count = zlib.compressobj(), bytearray(), 0, 0
    for rank, entry, _ in places:
        if len(packed) * 4 / 3 > _DETAIL_BYTES or unpacked > _UNPACKED_DETAIL_BYTES:
            break
        line = as_json(page_data.sample_details(entries[entry], rank, box_ranks[entry])).encode() + b"\n"
        packed += packer.compress(line)
        unpacked += len(line)
        count += 1
    return base64.b64encode(packed + packer.flush()).decode(), count


def _picture_order(places: Sequence[_Place]) -> list[int]:
    """The worst; then the worst of each category and group, so that no filter finds only text; then the rest."""
    rows = [row for row, place in enumerate(places) if place.sample.images]
    worst_of_kind: dict[tuple[int, str | None], int] = {}
    for row in rows:
        for kind in (*places[row].sample.categories, places[row].sample.group):
            worst_of_kind.setdefault((places[row].entry, kind), row)
    return list(islice(dict.fromkeys(chain(rows[:_SURE_PICTURES], worst_of_kind.values(), rows)), _MOST_PICTURES))


def _add_pictures(places: Sequence[_Place], pictures: Pictures) -> dict[int, list[int]]:
    """From a row's number to those of its pictures."""
    order = _picture_order(places)
    shares = [3 if turn < _FINE_PICTURES else 1 for turn in range(min(len(order), _SURE_PICTURES))]
    one_share = pictures.room // max(1, sum(shares))
    found = {}
    for turn, row in enumerate(order):
        share = one_share * (shares[turn] if turn < len(shares) else 1)
        if share <= 0 or (numbers := pictures.add(places[row].sample.images, share)) is None:
            break
        found[row] = numbers
    return found


def _spikes(spikes: Sequence[Spike], pictures: Pictures) -> list[Json]:
    """Every spike names its worst sample before any names its second, and likewise for texts and pictures."""
    turns = sorted((rank, which) for which, spike in enumerate(spikes) for rank in range(len(spike.samples)))
    samples = [spikes[which].samples[rank] for rank, which in turns]
    shown: list[Json] = [{"key": one.key, "loss": number(one.loss), "tokens": one.tokens} for one in samples]
    shown = shown[: len(list(_within(_SPIKE_TEXT_BYTES, shown)))]
    replayed = [(data, sample.card) for data, sample in zip(shown, samples, strict=False) if sample.card]
    cards = _within(_SPIKE_TEXT_BYTES, (page_data.card_data(card) for _, card in replayed))
    for (data, card), card_data in zip(replayed, cards, strict=False):
        data |= {"card": card_data, "pictures": pictures.add(card.figures, _SPIKE_PICTURE_SHARE)}
    by_spike: list[list[Json]] = [[] for _ in spikes]
    for (_, which), data in zip(turns, shown, strict=False):
        by_spike[which].append(data)
    return [
        {"step": one.step, "loss": number(one.loss), "usual": number(one.usual), "count": len(one.samples)}
        | {"samples": named}
        for one, named in zip(spikes, by_spike, strict=True)
    ]


def _picture(image: ImageRef | Figure, share: int) -> Json:
    try:
        shown, size = _opened(image)
    except (LitMMError, OSError) as error:
        return {"problem": str(error)}
    encoded = _encoded(shown, share * 3 // 4)  # Base64 writes three bytes as four.
    return {
        "source": "data:image/webp;base64," + base64.b64encode(encoded).decode(),
        "size": size,
        "name": "" if isinstance(image, Figure) else image.name,
    }


def _opened(image: ImageRef | Figure) -> tuple[Image.Image, Size]:
    """The picture, upright and at most `LONGEST_SIDE` long, and the original's size, to which boxes refer."""
    if isinstance(image, Figure):
        return Image.open(io.BytesIO(base64.b64decode(image.source.partition(",")[2]))), image.size
    if image.frame is None:
        image = sized(image)
        return upright(image, min(1.0, LONGEST_SIDE / max(image.size))), image.size
    frame = Image.fromarray(decode(image).pixels)
    size = frame.size
    frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return frame, size


def _encoded(image: Image.Image, most_bytes: int) -> bytes:
    """Quality gives way before size, as small print survives coarse compression better than shrinking."""
    best = _FINE_QUALITY if max(image.size) <= _LEAST_SIDE else _GOOD_QUALITY
    if len(encoded := _webp(image, best)) <= most_bytes:
        return encoded
    quality = max(_LEAST_QUALITY, round(best * (most_bytes / len(encoded)) ** 2))
    encoded, side = _webp(image, quality), max(image.size)
    while len(encoded) > most_bytes and side > _LEAST_SIDE:
        side = max(_LEAST_SIDE, int(0.95 * side * math.sqrt(most_bytes / len(encoded))))
        smaller = image.copy()
        smaller.thumbnail((side, side), Image.Resampling.LANCZOS)
        encoded = _webp(smaller, quality)
    return encoded


def _webp(image: Image.Image, quality: int) -> bytes:
    image.save(saved := io.BytesIO(), "WEBP", quality=quality, method=2)
    return saved.getvalue()

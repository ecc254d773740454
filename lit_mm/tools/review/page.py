"""A review or a comparison as one HTML page that needs no other file and stays under 20 MB.

Each part has a limit, and is filled from the worst sample down: rows (key, loss and scores), then details (texts,
tokens and boxes), then pictures, which get all that the others leave.
"""

import base64
import hashlib
import io
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import NamedTuple

from PIL import Image

from lit_mm.batches.cards import LONGEST_SIDE, Figure
from lit_mm.errors import LitMMError
from lit_mm.samples import ImageRef, Size
from lit_mm.sources.headers import sized
from lit_mm.tools.review import page_data
from lit_mm.tools.review.page_data import Json, a_few, as_json, number
from lit_mm.tools.review.records import Comparison, Review, ReviewedEntry, ReviewedSample, Spike
from lit_mm.tools.templates import fill
from lit_mm.vision.decoding import decode
from lit_mm.vision.drawing import upright

_PAGE_BYTES = 19_500_000
"""Leaves room for the scripts, and for the lists that say which sample has which picture."""
_ROW_BYTES = 5_000_000
_DETAIL_BYTES = 3_000_000
_STEP_BYTES = 3_000_000
_UNPACKED_BYTES = 30_000_000
_TABLE_BYTES = 1_000_000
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


def review_page(review: Review) -> str:
    return fill("review/review.html", review=review, **_parts(review, _PAGE_BYTES))


def comparison_page(comparison: Comparison) -> str:
    main = [one for one in comparison.differences if one.is_main]
    parts = [one for one in comparison.differences if not one.is_main]
    shown = len(list(_within(_TABLE_BYTES // 4, (one.cells() for one in parts))))  # Its tags take the rest.
    review = Review("", "", 0, comparison.entries, notes=comparison.notes)
    tables = {"main": main, "parts": parts[:shown], "part_count": len(parts), "runs": comparison.runs}
    return fill("review/compare.html", review=review, **tables, **_parts(review, _PAGE_BYTES - _TABLE_BYTES))


def _parts(review: Review, room: int) -> dict[str, str]:
    """What the page's scripts read, in about `room` bytes."""
    box_ranks = [page_data.ranked_boxes(entry) for entry in review.entries]
    names = [page_data.score_names(entry) for entry in review.entries]
    places = _worst_first(review.entries)
    all_rows = (page_data.sample_row(place.entry, place.sample, names[place.entry]) for place in places)
    rows = list(_within(_ROW_BYTES, all_rows))
    all_details = (page_data.sample_details(review.entries[at], rank, box_ranks[at]) for rank, at, _ in places)
    details, detailed = _packed(islice(all_details, len(rows)), _DETAIL_BYTES)
    steps, _ = _packed(map(page_data.step_row, review.steps), _STEP_BYTES)
    pictures = Pictures(_SPIKE_PICTURE_BYTES)
    data: Json = {
        "entries": list(map(page_data.entry_data, review.entries, box_ranks)),
        "excluded": {setting: asdict(own) for setting, own in review.exclusions.items()},
        "curves": [page_data.curve_data(curve) for curve in review.curves],
        "spikes": _spikes(review.spikes, pictures),
        "rows": rows,
    }
    text = as_json(data).encode()
    pictures.room = room - len(text) - len(details) - len(steps) - (_SPIKE_PICTURE_BYTES - pictures.room)
    data["picturesOfRows"] = _add_pictures(places[:detailed], pictures)
    data["identity"] = hashlib.sha256(text).hexdigest()[:16]
    return {"data": as_json(data), "details": details, "steps": steps, "pictures": as_json(pictures.held)}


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


def _packed(values: Iterable[object], room: int) -> tuple[str, int]:
    """A line of JSON for each of the first values, compressed and in base64; and the number of lines."""
    packer, packed, unpacked, count = zlib.compressobj(), bytearray(), 0, 0
    for value in values:
        if len(packed) * 4 / 3 > room or unpacked > _UNPACKED_BYTES:
            break
        line = as_json(value).encode() + b"\n"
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

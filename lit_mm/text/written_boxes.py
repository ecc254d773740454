"""Boxes and points that a dataset has already written as text, in the manner of one model or another."""

import re
from collections.abc import Callable, Collection, Iterator

from lit_mm.conversation import Verbatim
from lit_mm.samples import Polygon, Size

_LOCATIONS = r"(?:<loc_?\d{1,4}>){2,}(?:<seg\d{3}>)*"
_NUMBERS = r"[\[(]\s*-?[\d.]+\s*,\s*-?[\d.]+\s*[,)\]]"
_TAGGED = r"<(?:box|bbox|quad|points?)>\s*[\[(]*[\d.]|<points? x1?=|\{<\d+><\d+>"
_NUMBER = r"-?\d+(?:\.\d+)?"
_PAIR = rf"\s*(?:x ?= ?)?{_NUMBER}\s*,\s*(?:y ?= ?)?{_NUMBER}\s*"
_LIST = rf"[\[(]{_PAIR}(?:,{_PAIR})*[\])]"
_KEY_OF_A_PLACE = r"\b(?:\w+_2d|(?:b|\w+_|bounding )?box(?:es)?|(?:\w+_)?coordinate\d?)[\"']?\s*[:=]\s*[\"']?"
_ACTION = r"\b(?:\w{0,20}click\w{0,20}|tap|move_?to|drag_?to)"
_X_AND_Y = rf"\bx(?:\d|_?min|_?max)?[\"']?\s*[:=]\s*{_NUMBER}\s*,\s*[\"']?y\w*[\"']?\s*[:=]\s*{_NUMBER}"
_PIXELS = re.compile(
    rf"(?:{_KEY_OF_A_PLACE}|{_ACTION}[\"']?(?: at| on)?:?\s*)(?P<named>(?:\[\s*)?{_LIST}(?:\s*,\s*{_LIST})*)"
    rf"|(?P<tagged>\bx\d*=\"{_NUMBER}\"\s+y\d*=\"{_NUMBER}\")"
    rf"|{_LIST}|{_X_AND_Y}(?:\s*,\s*[\"']?{_X_AND_Y})?",
    re.IGNORECASE,
)
_SPEAKS_OF_BOXES = re.compile(
    r"\b(?:bbox|bounding box|locate|detect|where (?:is|are)|this region)|\bregion\W{0,3}[\[(]|_2d\b", re.IGNORECASE
)
_SPEAKS_OF_POINTS = re.compile(rf"{_ACTION}\b|\bpoint (?:to|at|out)\b|\bpixel coordinates", re.IGNORECASE)
_COORDINATES = re.compile(rf"<loc_?\d+>|{_NUMBERS}|{_TAGGED}|{_X_AND_Y}")
_SLACK = 1.05
"""How far written coordinates may reach, in sides of the image."""
_TOKENS = re.compile(
    rf"(?P<whole>{_LOCATIONS}"
    r"|<\|(?P<qwen>box|quad)_start\|>[\d\s,()]+<\|(?P=qwen)_end\|>"
    r"|<(?P<tag>box|quad)>[\d\s,.()\[\]]+</(?P=tag)>)"
    r"|(?P<open><\|object_ref_start\|>|<ref>)(?P<label>[^<>]{0,400})(?P<close><\|object_ref_end\|>|</ref>)"
    r"(?=\s*<\|?(?:box|quad)|\W{0,8}$)"
)


def has_coordinates(text: str) -> bool:
    return _COORDINATES.search(text) is not None


def asks_for_coordinates(text: str) -> bool:
    return re.search(r"\b(?:bbox|bounding box|coordinates)", text, re.IGNORECASE) is not None


def shapes_spoken_of(text: str) -> tuple[int, ...]:
    """How many bare numbers make a place in a chat with these words: 4 for a box, and 2 for a point."""
    if _SPEAKS_OF_POINTS.search(text):
        return 2, 4
    return (4,) if _SPEAKS_OF_BOXES.search(text) else ()


def is_within(shape: Polygon, size: Size) -> bool:
    return all(value <= _SLACK * size[axis % 2] for axis, value in enumerate(shape))


def with_pixels_moved(text: str, size: Size, move: Callable[[Polygon], Polygon], bare: Collection[int]) -> str:
    """The text with each place that it gives in pixels of an image of `size` moved.

    Numbers are a place after a word such as `bbox_2d` or `click`, as a tag's `x` and `y`, or if they lie in the image
    and `bare` has their count. Any others may be an ordinary list, and stay as they are.
    """

    def moved(found: re.Match[str]) -> str:
        pieces = re.split(rf"(?<![\w.])({_NUMBER})", found[0])
        shape = tuple(map(float, pieces[1::2]))
        is_place = found["named"] or found["tagged"] or (len(shape) in bare and is_within(shape, size))
        are_fractions = max(shape) <= 1
        are_percentages = "." in (found["tagged"] or "") and max(shape) <= 100  # As Molmo's points are.
        if not is_place or are_fractions or are_percentages:
            return found[0]
        pieces[1::2] = [str(round(value)) for value in move(shape)]
        return "".join(pieces)

    return _PIXELS.sub(moved, text)


def has_location_tokens(text: str) -> bool:
    """Those count in fractions of the image itself, without any padding."""
    return re.search(_LOCATIONS, text) is not None


def with_tokens_meant(text: str) -> Iterator[str]:
    """The text in pieces, of which those that spell a box are `Verbatim`, so that their tokens stay whole.

    A lone location token or tag spells no box, and stays text, as does a box's label.
    """
    at = 0
    for found in _TOKENS.finditer(text):
        yield text[at : found.start()]
        if found["whole"]:
            yield Verbatim(found["whole"])
        else:
            yield from (Verbatim(found["open"]), found["label"], Verbatim(found["close"]))
        at = found.end()
    yield text[at:]

"""Boxes and points that a dataset has already written as text, in the manner of one model or another."""

import re
from collections.abc import Callable, Iterator

from lit_mm.conversation import Verbatim
from lit_mm.samples import Polygon, Size

_LOCATIONS = r"(?:<loc_?\d{1,4}>){2,}(?:<seg\d{3}>)*"
_NUMBERS = r"[\[(]\s*[\d.]+\s*,\s*[\d.]+\s*[,)\]]"
_TAGGED = r"<(?:box|bbox|quad|points?)>\s*[\[(]*[\d.]|<points? x1?=|\{<\d+><\d+>"
_NUMBER = r"\d+(?:\.\d+)?"
_NAMED_PLACE = (
    r"(?:\b(?:\w+_2d|b?box(?:es)?|bounding[ _]box|coordinate)[\"']?\s*[:=]\s*\[?"
    r"|\b(?:\w*click\w*|tap|move_?to|drag_?to)[\"']?(?: at| on)?:?\s*)"
)
_PIXELS = re.compile(
    rf"(?P<name>{_NAMED_PLACE})?(?P<list>[\[(]\s*(?:x ?= ?)?{_NUMBER}(?:\s*,\s*(?:y ?= ?)?{_NUMBER}){{1,7}}\s*[\])])"
    rf"|(?P<attributes>\bx\d*=\"{_NUMBER}\"\s+y\d*=\"{_NUMBER}\")",
    re.IGNORECASE,
)
_SPEAKS_OF_BOXES = re.compile(r"\b(?:bbox|bounding box|region|locate|detect|where (?:is|are))|_2d\b", re.IGNORECASE)
_COORDINATES = re.compile(rf"<loc_?\d+>|{_NUMBERS}|{_TAGGED}|\(x ?= ?[\d.]+, ?y ?=")
_TOKENS = re.compile(
    rf"(?P<whole>{_LOCATIONS}"
    r"|<\|(?P<qwen>box|quad)_start\|>[\d\s,()]+<\|(?P=qwen)_end\|>"
    r"|<(?P<tag>box|quad)>[\d\s,.()\[\]]+</(?P=tag)>)"
    r"|(?P<open><\|object_ref_start\|>|<ref>)(?P<label>[^<>]{0,400})(?P<close><\|object_ref_end\|>|</ref>)"
    r"(?=\s*<\|?(?:box|quad)|\W{0,8}$)"
)


def has_coordinates(text: str) -> bool:
    return _COORDINATES.search(text) is not None


def speaks_of_boxes(text: str) -> bool:
    return _SPEAKS_OF_BOXES.search(text) is not None


def with_pixels_moved(text: str, size: Size, move: Callable[[Polygon], Polygon], bare_boxes: bool) -> str:
    """The text with each place that it gives in pixels of an image of `size` moved.

    Numbers are a place after a word such as `bbox_2d` or `click`, as a tag's `x` and `y`, or with `bare_boxes` as the
    corners of a box in the image. Any others may be an ordinary list, and stay as they are.
    """

    def moved(found: re.Match[str]) -> str:
        pieces = re.split(rf"(?<![\w.])({_NUMBER})", found["list"] or found["attributes"])
        shape = tuple(map(float, pieces[1::2]))
        is_box = len(shape) == 4 and shape[0] < shape[2] <= size[0] and shape[1] < shape[3] <= size[1]
        is_place = found["name"] or found["attributes"] or (bare_boxes and is_box)
        are_fractions = max(shape) <= 1
        if not is_place or are_fractions or len(shape) % 2:
            return found[0]
        pieces[1::2] = [str(round(value)) for value in move(shape)]
        return (found["name"] or "") + "".join(pieces)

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

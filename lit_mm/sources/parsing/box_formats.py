"""The ways to write a box as four numbers, and an entry's `box_format`, which names one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lit_mm.errors import ConfigError
from lit_mm.samples import Box, Polygon, Size

BoxFormatSpec = str | Sequence[str] | Mapping[str, str]
"""An order, a unit or both: `xywh`, `xywh percent`, `[xywh, percent]`, `{order: xywh, unit: percent}`."""

ORDERS = ("xyxy", "xywh", "cxcywh", "yxyx")
FULL_SIDE = {"fractions": 1, "percent": 100, "thousandths": 1000}
"""For each unit but pixels, the number that stands for the image's whole width or height."""
UNITS = ("pixels", *FULL_SIDE)
LARGEST_FRACTION = 1.5
"""Coordinates that all stay below this are taken for fractions."""
_SYNONYMS = {
    **dict.fromkeys(("pixel", "px", "absolute", "abs"), "pixels"),
    **dict.fromkeys(("fraction", "normalized", "normalised", "relative", "rel"), "fractions"),
    **dict.fromkeys(("percents", "percentage", "percentages", "%"), "percent"),
    **dict.fromkeys(("thousandth", "permille", "1000"), "thousandths"),
    "ltrb": "xyxy",
    "ltwh": "xywh",
}


@dataclass(frozen=True)
class BoxFormat:
    """A part that is empty is left for the data to settle."""

    order: str = ""
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.order} {self.unit}".strip()


def parse_box_format(spec: BoxFormatSpec | None) -> BoxFormat:
    if spec is None:
        return BoxFormat()
    parts = list(spec.values()) if isinstance(spec, Mapping) else spec if isinstance(spec, list | tuple) else [spec]
    words = re.findall(r"[^\s_,;:/()\[\]-]+", " ".join(map(str, parts)).lower())
    words = [_SYNONYMS.get(word, word) for word in words if word != "in"]
    orders, units = ([word for word in words if word in known] for known in (ORDERS, UNITS))
    if not words or len(orders) > 1 or len(units) > 1 or len(orders) + len(units) < len(words):
        raise ConfigError(
            f"box_format must be an order ({', '.join(ORDERS)}), a unit ({', '.join(UNITS)}) or one of each, "
            f"as in 'xywh pixels', not {spec!r}."
        )
    return BoxFormat("".join(orders), "".join(units))


def as_corners(numbers: Polygon, order: str) -> Box:
    a, b, c, d = numbers
    if order == "xywh":
        return a, b, a + c, b + d
    if order == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return (b, a, d, c) if order == "yxyx" else (a, b, c, d)


def in_pixels(shape: Polygon, unit: str, size: Size) -> Polygon:
    if unit == "pixels":
        return shape
    return tuple(value * size[place % 2] / FULL_SIDE[unit] for place, value in enumerate(shape))

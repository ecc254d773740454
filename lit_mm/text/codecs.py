"""Boxes and points as text, and back. A shape is 2, 4 or 8 numbers, in pixels of the model's input."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from typing import Annotated, ClassVar, Literal, NamedTuple

from annotated_types import Ge

from lit_mm.runtime.validation import Count, checked
from lit_mm.samples import Polygon, Size
from lit_mm.text.masking import Text

NOTHING = "There is none."
_SAYS_NOTHING = re.compile(r"there (is|are) none\.?|(```(json)?)?\s*\[\s*]\s*(```)?", re.IGNORECASE)
_OVERSHOOT = 0.25
"""How far a number may lie outside the input, as a share of its side. One further out is in another unit."""
_TAG = r"<[^\s<>]+>"
_NUMBER = r"-?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})"
_NUMBERS = re.compile(rf"(?<![\d.]){_NUMBER}")


class Group(NamedTuple):
    """Shapes under one label, which may be empty."""

    label: str
    shapes: Sequence[Polygon]
    complete: bool = True
    """False keeps the loss off whatever says that the group ends here."""


class Codec:
    def tokens(self) -> tuple[str, ...]:
        """Tokens that the tokenizer must have."""
        return ()

    def write(self, groups: Sequence[Group], size: Size) -> list[Text]:
        raise NotImplementedError

    def scan(self, text: str, size: Size, numbers: int) -> Iterator[tuple[str, Polygon]]:
        """Label and numbers, in pixels, of everything that looks like a shape, however many numbers it has."""
        raise NotImplementedError

    def parse(self, text: str, size: Size, numbers: int = 4) -> tuple[list[tuple[str, Polygon]], bool]:
        """The shapes that can be read, and whether that was all of them. `numbers` is how many a box should have.

        A text without any shape counts as read only if it says that there is none.
        """
        found = list(self.scan(text, size, numbers))
        if not found:
            return [], _SAYS_NOTHING.fullmatch(text.strip()) is not None
        shapes = [(label, shape) for label, shape in found if len(shape) in (2, 4, 8) and _is_in_frame(shape, size)]
        return shapes, len(shapes) == len(found)


def _is_in_frame(shape: Polygon, size: Size) -> bool:
    """An input whose size is not known, and so given as 0, bounds nothing."""
    shares = (value / side for value, side in zip(shape, cycle(size)) if side)
    return all(-_OVERSHOOT <= share <= 1 + _OVERSHOOT for share in shares)


def _escaped(text: str, marks: str) -> str:
    """JSON text in which each character that the pattern `marks` matches is an escape."""
    return re.sub(marks, lambda mark: f"\\u{ord(mark[0]):04x}", text)


def _written(label: str, *misread: str) -> str:
    """The label as it is or, where it would not be read back so, as a JSON string. `misread` adds a codec's cases."""
    if not re.search("|".join([r'^\s|\s$|\n|^".*"$', _TAG, *misread]), label):
        return label
    return _escaped(json.dumps(label, ensure_ascii=False), r"[<\[;]")


def _label(text: str) -> str:
    """The label that `_written` has made this text of."""
    text = text.strip()
    with suppress(ValueError):
        return str(json.loads(text, strict=False)) if text.startswith('"') else text
    return text


def _fractions(shape: Polygon, size: Size) -> list[float]:
    return [min(max(value / size[axis % 2], 0.0), 1.0) for axis, value in enumerate(shape)]


def _pixels(fractions: Sequence[float], size: Size) -> Polygon:
    return tuple(value * size[axis % 2] for axis, value in enumerate(fractions))


def _y_first(values: Sequence[float]) -> list[float]:
    """With each pair swapped, which also undoes it. An odd count of numbers is no shape, and gives none."""
    return [] if len(values) % 2 else [values[index ^ 1] for index in range(len(values))]


def _numbers(text: str) -> list[float]:
    return list(map(float, _NUMBERS.findall(text)))


def _counts(text: str, unit: float = 1.0) -> list[float]:
    """The numbers of a form that counts in whole units. Fractions of 1 are another form's, and give none."""
    values = _numbers(text)
    return [] if "." in text and max(values, default=0) <= 1 else [value / unit for value in values]


def _whole(values: list[float], closed: bool, numbers: int) -> list[float]:
    """Two numbers at a cut-off end are the start of a box, not a point."""
    return values if closed or len(values) == numbers else []


@dataclass(frozen=True)
@checked
class Plain(Codec):
    """Shikra's and LLaVA's form: `cat [0.120,0.300,0.560,0.910;0.100,...]`, a line per category."""

    decimals: Count = 3
    """The digits of each number after the decimal point."""

    _opening: ClassVar = r"\[\s*(?=-?[\d.])"
    _around_label: ClassVar = r"^[\s,;\]]+|[\s\[]+$"
    _other_form: ClassVar = r"""(_2d["']?\s*:|"(point|quad)":|<(box|quad)>)$"""
    """What stands before the brackets of the codecs that have some too."""

    def spelt(self, fraction: float) -> str:
        return f"{fraction:.{self.decimals}f}"

    def fractions_in(self, text: str) -> list[float]:
        return _numbers(text)

    def write(self, groups: Sequence[Group], size: Size) -> list[Text]:
        pieces = []
        for number, (label, shapes, complete) in enumerate(groups):
            body = ";".join(",".join(map(self.spelt, _fractions(shape, size))) for shape in shapes)
            pieces += [Text("\n" * bool(number), loss=groups[number - 1].complete)]
            label = _written(label, self._opening, self._around_label, self._other_form)
            pieces += [Text(f"{label} [{body}" if label else f"[{body}"), Text("]", loss=complete)]
        return [piece for piece in pieces if piece.text]

    def scan(self, text: str, size: Size, numbers: int) -> Iterator[tuple[str, Polygon]]:
        label, at = "", 0
        for found in re.finditer(rf"{self._opening}([^\[\]\n]*)(\]?)", text):
            if "," not in found[1] and " " not in found[1] and found[2]:
                continue  # A number in brackets, as a category's name may have.
            label = re.sub(self._around_label, "", text[at : found.start()]).rpartition("\n")[2] or label
            *closed, last = found[1].split(";")
            for values in (*map(self.fractions_in, closed), _whole(self.fractions_in(last), bool(found[2]), numbers)):
                yield _label(label), () if re.search(self._other_form, label) else _pixels(values, size)
            at = found.end()


@dataclass(frozen=True)
class Digits(Plain):
    """PerceptionLM's form: `cat [120,300,560,910]`, the digits after the decimal point, with leading zeros."""

    def spelt(self, fraction: float) -> str:
        unit = 10**self.decimals
        return f"{min(round(fraction * unit), unit - 1):0{self.decimals}d}"

    def fractions_in(self, text: str) -> list[float]:
        return _counts(text, 10**self.decimals)


_WRAPPINGS = {
    "qwen": ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"),
    "qwen2": (
        "<|object_ref_start|>",
        "<|object_ref_end|>",
        "<|box_start|>",
        "<|box_end|>",
        "<|quad_start|>",
        "<|quad_end|>",
    ),
    "internvl": ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"),
}
_TELLING_TOKENS = {"<|box_start|>": "qwen2", "<IMG_CONTEXT>": "internvl"}
"""The style of a tokenizer that has the token."""


@dataclass(frozen=True)
@checked
class Thousandths(Codec):
    """Whole numbers from 0 to 1000, wrapped as `qwen` (Qwen-VL), `qwen2` (Qwen2-VL) or `internvl` does."""

    style: Literal["qwen", "qwen2", "internvl"] | None = None
    """`qwen`, `qwen2` or `internvl`. Default: the one whose tokens the tokenizer has, else `qwen`."""
    known_tokens: Collection[str] = ()

    def __post_init__(self) -> None:
        own = (style for token, style in _TELLING_TOKENS.items() if token in self.known_tokens)
        object.__setattr__(self, "style", self.style or next(own, "qwen"))
        object.__setattr__(self, "known_tokens", ())

    def write(self, groups: Sequence[Group], size: Size) -> list[Text]:
        marks = _WRAPPINGS[str(self.style)]
        pieces = []
        for number, (label, shapes, complete) in enumerate(groups):
            if label:
                pieces += [
                    Text(marks[0], True, number == 0 or groups[number - 1].complete),
                    Text(_written(label)),
                    Text(marks[1], True),
                ]
            start, end = marks[4:] if len(shapes[0]) == 8 else marks[2:4]
            rows = [[round(1000 * value) for value in _fractions(shape, size)] for shape in shapes]
            if self.style == "internvl":
                pieces += [Text(start + json.dumps(rows)[:-1], True), Text("]" + end, True, complete)]
            else:
                pairs = (",".join(f"({x},{y})" for x, y in zip(row[0::2], row[1::2], strict=True)) for row in rows)
                pieces += [Text(start + body + end, True) for body in pairs]
        return pieces

    def scan(self, text: str, size: Size, numbers: int) -> Iterator[tuple[str, Polygon]]:
        ref, ref_end, box, box_end, quad, quad_end = map(re.escape, _WRAPPINGS[str(self.style)])
        label = ""
        for found in re.finditer(
            rf"{ref}((?:(?!{ref}).)*?){ref_end}|(?:{box}|{quad})([^<]*)({box_end}|{quad_end})?", text
        ):
            if found[1] is not None:
                label = _label(found[1])
                continue
            for body in [body for body in found[2].split("]") if _NUMBERS.search(body)] or [""]:
                yield label, _pixels(_whole(_counts(body, 1000), bool(found[3]), numbers), size)


@dataclass(frozen=True)
class Pixels(Codec):
    """Qwen2.5-VL's form: `[{"bbox_2d": [12, 30, 56, 91], "label": "cat"}]`, in pixels of the resized input."""

    _keys: ClassVar = {2: "point_2d", 4: "bbox_2d", 8: "quad_2d"}
    """By how many numbers a shape has."""
    _steps: ClassVar[int | None] = None
    """How many units a side of the input has, where those are not its pixels."""

    def _ordered(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def write(self, groups: Sequence[Group], size: Size) -> list[Text]:
        pieces, settled = [Text("[")], True
        grid = (self._steps, self._steps) if self._steps else size
        for label, shapes, complete in groups:
            for shape in shapes:
                whole = [round(value) for value in self._ordered(_pixels(_fractions(shape, size), grid))]
                item = {self._keys[len(shape)]: whole, **({"label": label} if label else {})}
                text = _escaped(json.dumps(item, ensure_ascii=False), f"(?={_TAG})<")
                pieces += [Text(", ", loss=settled)] * (len(pieces) > 1) + [Text(text)]
                settled = True
            settled = complete
        return [*pieces, Text("]")]

    def scan(self, text: str, size: Size, numbers: int) -> Iterator[tuple[str, Polygon]]:
        keys = "|".join(self._keys.values())
        for item in re.findall(r'\{(?:"(?:[^"\\\n]|\\.)*"|[^{}])*', text):
            shape = re.search(rf"""\b(?:{keys})["']?\s*:\s*\[([^\[\]]*)(\]?)""", item)
            named = re.search(r"""\blabel["']?\s*:\s*(?:("(?:[^"\\]|\\.)*")|'([^']*)')""", item)
            values = self._ordered(_whole(_counts(shape[1]), bool(shape[2]), numbers)) if shape else []
            label = _label(named[1] or named[2]) if named else ""
            yield label, _pixels([value / self._steps for value in values], size) if self._steps else tuple(values)


@dataclass(frozen=True)
class JsonThousandths(Pixels):
    """Qwen3-VL's and Qwen3.5's form: the JSON of `pixels`, with whole numbers from 0 to 1000."""

    _steps = 1000


@dataclass(frozen=True)
class Box2d(JsonThousandths):
    """Gemma 4's form: `[{"box_2d": [300, 120, 910, 560], "label": "cat"}]`, from 0 to 1000, with y before x."""

    _keys: ClassVar = {2: "point", 4: "box_2d", 8: "quad"}

    def _ordered(self, values: Sequence[float]) -> list[float]:
        return _y_first(values)


@dataclass(frozen=True)
@checked
class Bins(Codec):
    """One token per number: `paligemma` (`<loc0123>`, y first, label last) or `florence` (`<loc_123>`, label first)."""

    style: Literal["paligemma", "florence"] | None = None
    """`paligemma` or `florence`. Default: the one whose tokens the tokenizer has, else `paligemma`."""
    bins: Annotated[int, Ge(2)] | None = None
    """How many values a number can take. Default: the style's own, 1024 or 1000."""
    known_tokens: Collection[str] = ()

    _separator: ClassVar = r"\s;|;\s*$"

    def __post_init__(self) -> None:
        object.__setattr__(self, "style", self.style or ("florence" if "<loc_0>" in self.known_tokens else "paligemma"))
        object.__setattr__(self, "known_tokens", ())

    @property
    def _count(self) -> int:
        return self.bins if self.bins is not None else 1000 if self.style == "florence" else 1024

    def _token(self, number: int) -> str:
        return f"<loc_{number}>" if self.style == "florence" else f"<loc{number:04d}>"

    def tokens(self) -> tuple[str, ...]:
        return tuple(map(self._token, range(self._count)))

    def _ordered(self, values: Sequence[float]) -> list[float]:
        return _y_first(values) if self.style == "paligemma" else list(values)

    def write(self, groups: Sequence[Group], size: Size) -> list[Text]:
        pieces: list[Text] = []
        settled = True
        for name, shapes, complete in groups:
            label = _written(name, "^;", self._separator)
            for number, shape in enumerate(shapes):
                bins = (min(int(v * self._count), self._count - 1) for v in self._ordered(_fractions(shape, size)))
                located = Text("".join(map(self._token, bins)), True)
                if self.style == "paligemma":
                    pieces += [Text(" ; ", loss=settled)] * bool(pieces) + [located, Text(f" {label}" if label else "")]
                else:  # Two points in a row would read as a box.
                    pieces += [Text(label if number == 0 else " " * (len(shape) == 2)), located]
                settled = True
            settled = complete
        return [piece for piece in pieces if piece.text]

    def scan(self, text: str, size: Size, numbers: int) -> Iterator[tuple[str, Polygon]]:
        start_of_token = "<loc_" if self.style == "florence" else "<loc"
        parts = re.split(rf"((?:{start_of_token}\d{{1,9}}>)+)", text)
        label = ""
        for before, run, after in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
            label = (
                _label(re.split(self._separator, after)[0]) if self.style == "paligemma" else _label(before) or label
            )
            values = [(int(number) + 0.5) / self._count for number in re.findall(r"\d+", run)]
            for start in range(0, len(values), numbers):
                shape = values[start : start + numbers]
                yield label, _pixels(self._ordered(_whole(shape, len(values) == 2, numbers)), size)


CODECS: dict[str, type[Codec]] = {
    "plain": Plain,
    "digits": Digits,
    "thousandths": Thousandths,
    "pixels": Pixels,
    "bins": Bins,
    "json_thousandths": JsonThousandths,
    "box_2d": Box2d,
}

"""Scores for text that was read from an image."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein
from scipy.optimize import linear_sum_assignment

from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target
from lit_mm.sources.parsing.records import as_list


def _spaced(text: str) -> str:
    """With single spaces, and one spelling of each accented letter."""
    return " ".join(unicodedata.normalize("NFC", text).split())


class CharacterErrorRate(MeanScore):
    """All edits over all true characters. A run of white space counts as one space."""

    higher_is_better = False

    def units(self, text: str) -> Sequence[str]:
        return _spaced(text)

    def weight(self, target: Target) -> float:
        return len(self.units(target.answers[0].text))

    def score(self, prediction: Prediction, target: Target) -> float:
        return Levenshtein.distance(self.units(prediction.text), self.units(target.answers[0].text))


class WordErrorRate(CharacterErrorRate):
    """All edits over all true words."""

    def units(self, text: str) -> Sequence[str]:
        return _spaced(text).split()


class FieldF1(Collected):
    """F1 of (field, value) pairs over all documents, for each field as `field_f1/FIELD`, and `valid_json`.

    Line items are paired off in any order, and a value counts only in its own item.
    """

    higher_is_better = True

    def record(self, prediction: Prediction, target: Target) -> Any:
        said, truth = (_loaded(text) for text in (prediction.text, target.answers[0].text))
        fields = ([field for field, _ in _pairs(value)] for value in (said, truth))
        return _right_fields(said, truth), *fields, whole_json(prediction.text) is not None

    def summarise(self, records: list[Any]) -> dict[str, float]:
        hits, totals, fields = Counter[str](), Counter[str](), set[str]()
        for right, said, truth, _ in records:
            hits.update(right)
            totals.update([*said, *truth])
            fields.update(truth)
        each = {f"field_f1/{field}": 2 * hits[field] / totals[field] for field in sorted(fields)}
        valid = sum(is_valid for *_, is_valid in records) / (len(records) or 1)
        overall = 2 * hits.total() / totals.total() if totals else valid  # An empty document is rightly "{}".
        return {"field_f1": overall, "valid_json": valid, **each}

    def of_each(self, records: list[Any]) -> list[dict[str, float]]:
        found = (self.summarise([record]) for record in records)
        return [{name: own[name] for name in ("field_f1", "valid_json")} for own in found]


def whole_json(text: str) -> Any:
    """The object or list that the whole text is, bare or in Markdown's code fence. Else None."""
    try:
        value = json.loads(re.sub(r"(?is)^```(?:json)?(.*)```$", r"\1", text.strip()))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _loaded(text: str) -> Any:
    """The JSON in the text; from broken JSON, the pairs of strings that are whole."""
    start = re.search(r"(\[\s*)?\{", text)
    try:
        return whole_json(text) or json.JSONDecoder(strict=False).raw_decode(text, start.start() if start else 0)[0]
    except (ValueError, RecursionError):
        return dict(re.findall(r'"([^"\\]+)"\s*:\s*"([^"\\]*)"', text))


def _right_fields(said: object, truth: object, path: str = "") -> list[str]:
    """The field of each value that is right. A list of one item equals that item."""
    if isinstance(said, dict) and isinstance(truth, dict):
        shared = (name for name in truth if name in said)
        return [field for name in shared for field in _right_fields(said[name], truth[name], _inside(path, name))]
    if not isinstance(said, list) and not isinstance(truth, list):
        pairs = Counter(_pairs(said, path)) & Counter(_pairs(truth, path))
        return [field for field, _ in pairs]
    right = [[_right_fields(ours, theirs, path) for theirs in as_list(truth)] for ours in as_list(said)]
    rows, columns = linear_sum_assignment([list(map(len, row)) for row in right] or [[]], maximize=True)
    return [field for row, column in zip(rows, columns, strict=True) for field in right[row][column]]


def _inside(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _pairs(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _pairs(item, _inside(path, name))
    elif isinstance(value, list):
        for item in value:
            yield from _pairs(item, path)
    elif value is not None and value != "":
        yield path, _spaced(value) if isinstance(value, str) else json.dumps(value).removesuffix(".0")

"""Scores for captions, on the scale of COCO's evaluation code: BLEU-4 and ROUGE-L up to 1, CIDEr-D up to 10."""

import math
import re
import statistics
from collections import Counter
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import LCSseq

from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target

_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
"""Thai, Lao, Japanese and Chinese put no spaces between words, so each character is a token."""
_LETTER = r"[\w\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0eff]"
"""With the accents and vowel signs that are written as characters of their own."""
_TOKEN = re.compile(rf"\w+?(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|{_LETTER}+(?:[-/]{_LETTER}+)*")


def tokenise(text: str) -> list[str]:
    """Lower case without punctuation, with `'s` and `n't` apart, much as the Penn Treebank tokenizer gives."""
    return _TOKEN.findall(_UNSPACED.sub(r" \g<0> ", text.lower()))


class _OfCaptions(Collected):
    higher_is_better = True

    def record(self, prediction: Prediction, target: Target) -> Any:
        return tokenise(prediction.text), [tokenise(answer.text) for answer in target.answers]


class Bleu4(_OfCaptions):
    """BLEU over runs of up to four words, for the whole entry."""

    def summarise(self, records: list[Any]) -> dict[str, float]:
        return {"bleu4": float(self.of_counts(np.sum(list(map(self.counts, records)), axis=0))) if records else 0.0}

    def counts(self, record: Any) -> list[int]:
        """For runs of 1 to 4 words, those that a reference has; then all that were said; then the true length.

        That is the length of the nearest reference. Of two equally near, COCO's code takes the shorter.
        """
        said, truths = record
        grams = [_grams(said, n) for n in range(1, 5)]
        true = (reduce(or_, (_grams(words, n) for words in truths), Counter[Any]()) for n in range(1, 5))
        length = min(map(len, truths), key=lambda own: (abs(own - len(said)), own), default=0)
        return [
            *((own & most).total() for own, most in zip(grams, true, strict=True)),
            *map(Counter.total, grams),
            length,
        ]

    def of_counts(self, sums: NDArray[Any]) -> NDArray[np.float64]:
        """From the sums of `counts`, along the first axis."""
        right, said, length = sums[:4], np.maximum(sums[4:8], 1), sums[8]
        return np.asarray(np.prod(right / said, axis=0) ** 0.25 * np.exp(np.minimum(1 - length / said[0], 0)))

    def of_each(self, records: list[Any]) -> list[dict[str, float]]:
        return [self.summarise([record]) for record in records]


class RougeL(MeanScore):
    """The F-score, with β = 1.2, of the best precision and the best recall of the longest common subsequence."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        said = tokenise(prediction.text)
        common = [(LCSseq.similarity(said, words), len(words)) for words in (tokenise(a.text) for a in target.answers)]
        if not any(length for length, _ in common):
            return 0.0
        precision, recall = max(length for length, _ in common) / len(said), max(n / (of or 1) for n, of in common)
        return 2.44 * precision * recall / (recall + 1.44 * precision)


def _grams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


class CiderD(_OfCaptions):
    """CIDEr-D. Its weights come from the entry's own references, so scores of sets of different size do not compare."""

    def summarise(self, records: list[Any]) -> dict[str, float]:
        return {"cider": statistics.fmean(own["cider"] for own in self.of_each(records)) if records else 0.0}

    def of_each(self, records: list[Any]) -> list[dict[str, float]]:
        by_order = [self._of_order(records, n) for n in range(1, 5)]
        return [{"cider": 10 * statistics.fmean(own)} for own in zip(*by_order, strict=True)]

    def _of_order(self, records: list[Any], n: int) -> list[float]:
        images_with = Counter(
            gram for _, truths in records for gram in {g for words in truths for g in _grams(words, n)}
        )

        def weighted(words: list[str]) -> dict[tuple[str, ...], float]:
            return {
                gram: count * math.log(len(records) / (images_with[gram] or 1))
                for gram, count in _grams(words, n).items()
            }

        def similarity(said: list[str], truth: list[str]) -> float:
            ours, theirs = weighted(said), weighted(truth)
            clipped = sum(min(value, theirs[gram]) * theirs[gram] for gram, value in ours.items() if gram in theirs)
            lengths = math.hypot(*ours.values()) * math.hypot(*theirs.values())
            return clipped / (lengths or 1) * math.exp(-((len(said) - len(truth)) ** 2) / 72)

        return [statistics.fmean(similarity(said, truth) for truth in truths or [[]]) for said, truths in records]

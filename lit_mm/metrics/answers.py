"""Scores for short answers."""

import re
from collections.abc import Callable, Sequence

from rapidfuzz.distance import Levenshtein

from lit_mm.metrics.choices import chooses
from lit_mm.metrics.mean import MeanScore
from lit_mm.metrics.wording import is_right, is_same
from lit_mm.results import Prediction, Target
from lit_mm.samples import Answer

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_CONTRACTED = """ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't he'd he's how'd how'll
how's isn't it'd it'll ma'am mightn't might've mustn't must've needn't o'clock oughtn't shan't should've shouldn't
somebody'll somebody's someone'd someone'll someone's something'd something'll that's there'd there're there's they'd
they'll they're they've wasn't we've weren't what'll what're what's what've when's where'd where's where've who'd
who'll who's who've why'll why're why's won't would've wouldn't y'all you'd you'll you're you've"""
_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())},
    **{word.replace("'", ""): word for word in _CONTRACTED.split()},
}


def normalise(text: str) -> str:
    """The VQA challenge's clean-up: case, punctuation, articles, numbers in words and contractions."""
    text = spaced = " ".join(text.lower().split())
    grouped_digits = re.search(r"\d,\d", spaced) is not None
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if grouped_digits or f"{mark} " in spaced or f" {mark}" in spaced else " ")
    words = [_SPELLINGS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split()]
    # An answer that is nothing but an article, such as the choice "A", must not equal an empty one.
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or spaced


def _as_written(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


def _best_match(prediction: Prediction, target: Target, rule: Callable[[str, str, str], bool]) -> float:
    if target.options:
        return float(any(chooses(prediction.text, answer.text, target.options) for answer in target.answers))
    return float(any(rule(prediction.text, answer.text, target.prompt) for answer in target.answers))


def _by_votes(answers: Sequence[Answer], agrees: Callable[[str], bool]) -> float:
    """min(people who agree / 3, 1), averaged over leaving out each person."""
    weights = [answer.weight for answer in answers]
    if any(answer.votes for answer in answers):
        votes = [float(answer.votes) for answer in answers]
    elif abs(sum(weights) - 1) < 1e-3:  # Shares of the challenge's ten people.
        votes = [10 * weight for weight in weights]
    elif max(weights, default=0) > 1:
        votes = weights
    else:  # Soft scores, which are this rule's results already.
        return max((answer.weight for answer in answers if agrees(answer.text)), default=0.0)
    people = sum(votes)
    agree = sum(count for count, answer in zip(votes, answers, strict=True) if agrees(answer.text))
    return (agree * min(max(agree - 1, 0) / 3, 1) + (people - agree) * min(agree / 3, 1)) / people


class ExactMatch(MeanScore):
    """The prediction has the words of an answer, whatever its case, punctuation and leading yes or no."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        return _best_match(prediction, target, is_same)


class Accuracy(MeanScore):
    """Whether the answer is right, also as a whole sentence. Where many people answered, three must agree with it."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        people, distinct = sum(answer.votes for answer in target.answers), len(target.answers)
        weighted = not people and len({answer.weight for answer in target.answers}) > 1
        if not target.options and (weighted or people >= 10 or people > max(distinct, 3)):
            return _by_votes(target.answers, lambda truth: is_right(prediction.text, truth, target.prompt))
        return _best_match(prediction, target, is_right)


class VqaAccuracy(MeanScore):
    """The VQA challenge's script to the letter, for comparing with published figures.

    As at commit a013f00 of GT-Vision-Lab/VQA, signs are dropped, and nothing is normalised where all people agree.
    """

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        if target.options:
            return _best_match(prediction, target, is_same)
        clean = normalise if len({_as_written(answer.text) for answer in target.answers}) > 1 else _as_written
        said = clean(prediction.text)
        return _by_votes(target.answers, lambda truth: clean(truth) == said)


class Anls(MeanScore):
    """DocVQA's score: 1 less the edit distance per character to the nearest answer, or 0 if that is below 0.5."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        best = max((_similarity(prediction.text, answer.text) for answer in target.answers), default=0.0)
        return best if best >= 0.5 else 0.0


def _similarity(said: str, answer: str) -> float:
    """As the challenge's script has it: case and spacing cost no edit, and the length is that of the raw text."""
    edits = Levenshtein.distance(*(" ".join(text.lower().split()) for text in (said, answer)))
    return 1 - edits / (max(len(said.upper()), len(answer.upper())) or 1)

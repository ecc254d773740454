import itertools

import pytest

from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy
from lit_mm.results import Target
from lit_mm.samples import Answer


def scored(metric, said, *answers):
    votes = tuple(Answer(text, answers.count(text) / len(answers), answers.count(text)) for text in set(answers))
    return float(metric()([said], [Target("k", answers=votes)]))


@pytest.mark.parametrize(
    ("said", "answer", "right"),
    [
        ("Yes.", "yes", 1),
        ("Two", "2", 1),
        ("the T-shirt", "t shirt", 1),
        ("1,000", "1000", 1),
        ("dont", "don't", 1),
        ("2.5", "25", 0),
        ("", "A", 0),
        ("no", "yes", 0),
    ],
)
def test_one_answer_is_matched_after_normalising(said, answer, right):
    assert scored(Accuracy, said, answer) == scored(ExactMatch, said, answer) == right


@pytest.mark.parametrize("agreeing", range(11))
def test_many_answers_follow_the_challenges_rule(agreeing):
    answers = ["cat"] * agreeing + [f"other{n}" for n in range(10 - agreeing)]
    published = sum(min(nine.count("cat") / 3, 1) for nine in itertools.combinations(answers, 9)) / 10
    assert scored(Accuracy, "cat", *answers) == pytest.approx(published) == scored(VqaAccuracy, "A cat", *answers)


def test_a_few_accepted_spellings_are_each_fully_right():
    assert scored(Accuracy, "ibm", "IBM", "I.B.M. Corp") == 1


@pytest.mark.parametrize(("said", "expected"), [("Kitten", 1), ("sitten", 5 / 6), ("kitxxx", 0)])
def test_anls_is_one_less_the_edit_distance_above_a_half(said, expected):
    assert scored(Anls, said, "kitten", "dog") == pytest.approx(expected)

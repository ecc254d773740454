import itertools
import random

import pytest

from lit_mm.metrics.answers import Accuracy, Anls, ExactMatch, VqaAccuracy
from lit_mm.results import Target
from lit_mm.samples import Answer


def scored(metric, said, *answers, question=""):
    votes = tuple(Answer(text, answers.count(text) / len(answers), answers.count(text)) for text in set(answers))
    return float(metric()([said], [Target("k", question, votes)]))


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
        *((said, "red", 1) for said in ("Red", "RED.", "**Red**", '"red"', "Red!", "Ｒｅｄ。", "Yes, red.")),
        *(("Green.", "green", 1), ("U.S.", "us", 1), ("5cm", "5 cm", 1), (".5", "0.5", 1), ("5.0", "five", 1)),
        *(("-5", "5", 0), ("5", "-5", 0), ("+5", "-5", 0), ("- 5", "5", 0), ("-$5", "$5", 0), ("-x", "x", 0)),
        *(("−5.", "-5", 1), ("-.5", "-0.5", 1), (".5", "5", 0), ("1e-5", "1e5", 0), ("1/2", "1-2", 0)),
        *(("A+", "A-", 0), ("A-", "A", 0), ("A+", "+", 0), ("a-.", "A-", 1), ("C#", "C", 0), ("C++", "C+", 0)),
        *(("<5", ">5", 0), ("<5", "5", 0), ("<5", "<=5", 0), ("≤ 5", "<=5", 1), ("!=5", "=5", 0), ("5%", "5", 0)),
        *(("A4", "4", 0), ("1,5", "15", 0), ("3:30", "330", 0), ("+", "-", 0), ("कि", "की", 0), ("?", "", 0)),
        ("No, the skull is not fractured.", "No", 1),
        ("No, the skull is not fractured.", "Yes", 0),
        ("Yes, there is no fracture", "yes", 1),
        ("**Yes** - it is", "yes", 1),
        ("No it is not", "no", 1),
        *(("Yes, and it is big.", "yes", 1), ("No fracture is seen.", "no", 1), ("Yes, maybe no", "yes", 0)),
        *(("Нет, это не так.", "нет", 1), ("是，有一只狗。", "是", 1), ("不是", "是", 0), ("٥", "5", 1)),
        *(("2.50", "2.5", 1), ("twenty-one", "21", 1), ("½", "1/2", 1), ("minus 5", "-5", 1), ("*red*", "red", 1)),
        *(("2²", "22", 0), ("x = - 5", "x = 5", 0), ("5'", '5"', 0), ("A-1", "1", 0), ("A positive", "positive", 0)),
        ("No.", "No, the skull is whole.", 1),
        ("Yes.", "No, the skull is whole.", 0),
        ("No, it is green.", "No, it is blue.", 0),
        ("Yes, it is blue.", "No, it is blue.", 0),
        *((said, "no", 0) for said in ("Nothing", "Not sure", "No idea", "No-one knows", "No or yes", "No. 5")),
        *((said, "yes", 0) for said in ("Yesterday", "Yes and no.", "Yes/No", "Yes. No.", "Eyes")),
        *(("No", "no entry", 0), ("entry", "no entry", 0), ("No entry", "entry", 0), ("Yes", "yes we can", 0)),
    ],
)
def test_case_punctuation_and_a_leading_yes_or_no_do_not_matter_and_signs_do(said, answer, right):
    for answers in ([answer], [answer] * 10):
        assert scored(Accuracy, said, *answers) == scored(ExactMatch, said, *answers) == right


def test_drawn_answers_keep_their_score_in_any_dress_and_lose_it_with_another_sign():
    draw = random.Random(0)
    for _ in range(60):
        number = draw.choice([str(draw.randrange(1, 5000)), f"{draw.randrange(99)}.{draw.randrange(1, 10)}"])
        unit = draw.choice(["", " mm", "°C", " red cells", "%"])
        sign, other = draw.sample(["", "-", "+", "<", ">", "≤", "≥", "±", "~"], 2)
        dress = draw.choice(["{}", "{}.", " {}\n", "**{}**", "({})", "Yes, {}."]).format
        case = draw.choice([str.upper, str.lower, str.title])
        truths = [sign + number + unit] * draw.choice([1, 10])
        for metric in (Accuracy, ExactMatch):
            assert scored(metric, dress(case(sign + number + unit)), *truths) == 1
            assert scored(metric, dress(case(other + number + unit)), *truths) == 0


@pytest.mark.parametrize(
    ("question", "said", "right", "wrong"),
    [
        ("What colour is the car?", "The car is red. It is parked.", "red", ["blue", "dark red", "yes"]),
        ("What colour is the car?", "The car is not red.", None, ["red"]),
        ("What colour is the car?", "The car is red and blue.", None, ["red"]),
        ("What colour is the car?", "The car is dark red.", "dark red", ["red"]),
        ("Is the car blue?", "No, it is red.", "red", ["blue", "yes"]),
        ("What colour is the car?", "Red. The car is parked.", "red", []),
        ("What colour is the car?", "It is red. Or blue.", None, ["red", "blue"]),
        ("Choose from: red, green, blue.", "red, green, blue", None, ["red", "green", "blue"]),
        ("What organ is on the left?", "left kidney", "left kidney", ["kidney"]),
        ("How many dogs are there?", "There are no dogs.", "0", ["1"]),
        ("Is the cat on the dog?", "The dog is on the cat.", None, ["yes"]),
        ("How cold is it?", "It is -5.", "-5", ["5"]),
        ("Is the cup on the left or the right side?", "The cup is on the left side.", "left", ["right", "yes"]),
        ("Is the cup on the left or the right side?", "left right", None, ["left", "right"]),
        ("Is the cup on the left or the right side?", "The cup is on the left or the right side.", None, ["left"]),
        ("Is the door open?", "The door is open.", "yes", ["no"]),
        ("Is the door open?", "The door isn't open.", "no", ["yes"]),
        ("Is the door open?", "Is the door open?", None, ["yes", "no"]),
        ("Is the door open?", "The door is green.", None, ["yes", "no"]),
        ("Is the door open?", "Answer: No, it is shut.", "no", ["yes"]),
        ("Is there a dog? Be brief.", "There is no dog in the picture.", "no", ["yes"]),
        ("Is there a dog?", "No dog lies on that sofa.", "no", ["yes"]),
        ("Is there a dog or a cat?", "No dog.", "no", ["dog"]),
    ],
)
def test_accuracy_reads_a_sentence_in_the_words_of_the_question(question, said, right, wrong):
    found = [truth for truth in filter(None, [right, *wrong]) if scored(Accuracy, said, truth, question=question)]
    assert found == ([right] if right else [])


@pytest.mark.parametrize("agreeing", range(11))
def test_many_answers_follow_the_challenges_rule(agreeing):
    answers = ["cat"] * agreeing + [f"other{n}" for n in range(10 - agreeing)]
    published = sum(min(nine.count("cat") / 3, 1) for nine in itertools.combinations(answers, 9)) / 10
    assert scored(Accuracy, "cat", *answers) == pytest.approx(published)
    assert scored(VqaAccuracy, "A cat", *answers) == pytest.approx(published if agreeing < 10 else 0)


@pytest.mark.parametrize(("said", "right"), [(" two\tdogs\n", 1), ("Two dogs", 0), ("2 dogs", 0), ("two dogs.", 0)])
def test_the_challenges_script_normalises_nothing_where_all_people_agree(said, right):
    answers = ["two dogs"] * 9 + ["two dogs "]
    assert scored(VqaAccuracy, said, *answers) == right
    assert scored(Accuracy, said, *answers) == scored(VqaAccuracy, said, *answers[:9], "2 dogs") == 1


def test_a_few_accepted_spellings_are_each_fully_right():
    assert scored(Accuracy, "ibm", "IBM", "I.B.M. Corp") == 1


@pytest.mark.parametrize(("said", "expected"), [("Kitten", 1), ("sitten", 5 / 6), ("kixxxx", 0), ("12", 0.5)])
def test_anls_is_one_less_the_edit_distance_from_a_half_up(said, expected):
    assert scored(Anls, said, "kitten", "13") == pytest.approx(expected)

"""What a multiple-choice question is trained on, and how its answers are scored."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from lit_mm import ModelSpec
from lit_mm.conversation import Picture
from lit_mm.errors import BadSample
from lit_mm.metrics.choices import chooses, chosen_letters
from lit_mm.results import Prediction
from lit_mm.samples import Answer, ImageRef, Sample
from lit_mm.tasks.vqa import Vqa
from tests.support import answers, batches, jsonl, module, painted, picture, write_json

COLOURS = ("green", "blue", "red")
IMAGES = (ImageRef("one"), ImageRef("two"))


def shown(task, sample, seed=0):
    asked, answer = task(sample, np.random.default_rng(seed)).turns
    return "".join(f"[{p.image.path}]" if isinstance(p, Picture) else p for p in asked.parts), "".join(answer.parts)


def rows_of(path, count=1, **entry):
    data = module(train={"set": {"path": str(path), **entry}}, batch_size=count, max_tiles=1)
    return list(answers(data, batches(data, 1)))


@pytest.mark.parametrize(("name", "count"), [("index.parquet", 1), ("some_images.parquet", 2), ("letters.jsonl", 1)])
def test_the_prompt_lists_hint_and_options_and_the_label_is_the_letter(shapes, name, count):
    rows = rows_of(shapes / "multiple_choice" / name, count)
    hint = "Hint: Compare areas.\n" * name.endswith(".parquet")
    assert len({prompt for _, prompt, _ in rows}) == count
    for _, prompt, label in rows:
        assert f"colour?\n{hint}A. green\nB. blue\nC. red" in prompt
        assert re.fullmatch(r"\s*B<[^<]+>\s*", label)


def test_prefix_and_suffix_are_question_and_answer(shapes):
    ((_, prompt, label),) = rows_of(shapes / "maestro_jsonl", split="train")
    assert "detect block" in prompt
    assert label.strip().startswith("<loc0102><loc0102><loc0512><loc0307> block")


@pytest.mark.filterwarnings("ignore:the codec added")
def test_each_location_of_a_suffix_is_one_token_with_bins(shapes):
    data = module(train={"set": {"path": str(shapes / "maestro_jsonl"), "split": "train"}}, codec="bins", batch_size=1)
    labels = batches(data, 1)[0].labels[0]
    tokens = data.tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist())
    assert tokens[:4] == ["<loc0102>", "<loc0102>", "<loc0512>", "<loc0307>"]


def test_no_crop_hides_the_block_that_a_suffix_locates(shapes, tmp_path):
    """The block spans x = 20 to 60 of 200, and a centre crop starts at 50."""

    def seen(entry):
        spec = ModelSpec(template="chatml", image_size=100, fit="crop")
        return painted(batches(module(train={"set": entry}, processor=spec, batch_size=1), 1)[0].images[0])

    assert seen({"path": str(shapes / "maestro_jsonl"), "split": "train"}) == pytest.approx((10, 10, 30, 50), abs=2)
    image = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(image).rectangle((20, 10, 59, 49), "red")
    image.save(tmp_path / "a.png")
    worded = write_json(tmp_path / "rows.jsonl", [{"image": "a.png", "prefix": "caption en", "suffix": "a block"}])
    assert seen({"path": str(worded)}) == pytest.approx((0, 10, 10, 50), abs=2)


def test_an_order_of_options_is_trained_and_scored_as_it_is_written(tmp_path):
    row = {"image": picture(tmp_path / "a.png").name, "question": "Order them", "choices": COLOURS, "answer": "C, A, B"}
    ((_, _, label),) = rows_of(write_json(tmp_path / "rows.jsonl", [row]))
    assert label.strip().startswith("C, A, B<")
    assert [chooses(text, "C, A, B", COLOURS) for text in ("C, A, B", "A, B, C")] == [True, False]
    assert chooses("C, A", "A, C", COLOURS)


@pytest.mark.parametrize(("question", "correct"), [("How?", (2, 0, 1)), ("How?", (0, 1, 2)), ("Rank two.", (0, 2))])
def test_an_order_follows_its_options_through_a_shuffle(question, correct):
    sample = Sample(question=question, options=COLOURS, correct=correct)
    for prompt, label in {shown(Vqa(shuffle_options=True), sample, seed) for seed in range(30)}:
        lettered = dict(re.findall(r"\n(\w)\. (\w+)", prompt))
        assert [lettered[letter] for letter in label.split(", ")] == [COLOURS[index] for index in correct]


def test_a_set_of_options_is_named_in_the_order_of_the_alphabet_after_a_shuffle():
    sample = Sample(question="Which?", options=COLOURS, correct=(0, 2))
    assert {shown(Vqa(shuffle_options=True), sample, seed)[1] for seed in range(30)} == {"A, B", "A, C", "B, C"}


@pytest.mark.parametrize("path", ["math-vision", "math-vision/data/testmini.jsonl"])
def test_math_vision_is_read_as_it_is(data, path):
    records = {f"set/{row['id']}": row for row in jsonl(data / "math-vision/data/testmini.jsonl")}
    rows = rows_of(data / path, 30, task={"name": "vqa", "shuffle_options": False})
    assert {key for key, _, _ in rows} == set(records)
    for key, prompt, label in rows:
        assert label.strip().partition("<")[0] == records[key]["answer"]
        assert not re.search(r"<image\d", prompt)
        assert ("Options: A, B, C, D, E" in prompt) == (records[key]["options"] == list("ABCDE"))


def test_shuffling_moves_the_label_and_the_pictures_with_their_options_in_training_only():
    sample = Sample(images=IMAGES, question="Which?", options=("<image>", "<image>", "x"), correct=(1,))
    visits = {shown(Vqa(shuffle_options=True), sample, seed) for seed in range(60)}
    assert len(visits) == 6
    assert all(f"\n{label}. [two]" in prompt for prompt, label in visits)
    for task in (Vqa(), Vqa(shuffle_options=True, stage="val")):
        assert {shown(task, sample, seed) for seed in range(9)} == {("Which?\nA. [one]\nB. [two]\nC. x", "B")}


@pytest.mark.parametrize(
    ("question", "options"),
    [
        *(
            ("Which?", ("x", "y", last))
            for last in ("All of the above", "A and B", "both (a) and (b)", "None of these")
        ),
        ("Which?", ("A", "B", "C")),
        ("Which? (A) x (B) y", ("x", "y")),
    ],
)
def test_options_that_speak_of_places_are_not_shuffled(question, options):
    sample = Sample(question=question, options=options, correct=(0,))
    assert {shown(Vqa(shuffle_options=True), sample, seed) for seed in range(20)} == {shown(Vqa(), sample)}


def test_images_stand_at_their_markers_and_the_first_is_painted():
    def sample(question):
        return Sample(images=IMAGES, question=question, answers=(Answer("no"),), hidden=((0, 0, 1, 1),))

    assert shown(Vqa(), sample("Is <image> like <image>?"))[0] == "Is [one] like [two]?"
    assert shown(Vqa("Be brief."), sample("<image>\nAlike?"))[0] == "[one][two]Alike?\nBe brief."
    first, second, _ = Vqa()(sample("Alike?"), np.random.default_rng(0)).turns[0].parts
    assert (first.hidden, second.hidden) == (((0, 0, 1, 1),), ())
    with pytest.raises(BadSample, match="3 <image> markers"):
        shown(Vqa(), sample("<image><image><image>?"))


@pytest.mark.parametrize(
    ("text", "letters"),
    [
        *((text, "B") for text in ("B", "b", "(B)", "B. blue", "Blue.", "The answer is (B).", "**Answer:** B")),
        *((text, "B") for text in ("A dog is blue.", "I think B", r"\boxed{B}", "A is wrong. The answer is B.")),
        *((text, "B") for text in ("It is blue, not red.", "<think>A?</think>B", "The answer is a blue one")),
        *((text, "A") for text in ("A", "A is correct", "The answer is A because it is not red.", "A. green")),
        *((text, "B") for text in ("A is green, but the block is blue, so B.", "B. The answer A is tempting")),
        *((text, "B") for text in ("B. Answer C seems likely too.", "C looks close. Therefore, B", "B is blue")),
        *((text, "B") for text in ("I pick answer B.", "B. It is no red, so C is out.", "The answer is B which fits")),
        *((text, "") for text in ("A is green, but the block is blue.",)),
        *((text, "CAB") for text in ("C, A, B", "CAB", "The answer is C, A, B.")),
        *((text, "AC") for text in ("A, C", "AC", "The answers are A and C.")),
        *((text, "") for text in ("", "A dog is here.", "A or B", "green or blue", "D", "Bluebell", "Answer: A dog")),
    ],
)
def test_the_letter_is_taken_from_a_free_answer(text, letters):
    assert chosen_letters(text, COLOURS) == list(letters)


def test_the_default_metric_scores_free_answers_of_a_real_batch(tmp_path):
    from lit_mm.metrics.answers import Accuracy

    row = {"image": picture(tmp_path / "a.png").name, "question": "Which?", "choices": COLOURS, "answer": "blue"}
    entry = {"path": str(write_json(tmp_path / "rows.jsonl", [row])), "task": {"name": "vqa", "shuffle_options": True}}
    (opened,) = module(train={"set": entry}, val={"set": entry}).pipeline.entries["val"].values()
    target = opened.producer.render(opened.producer.plan(opened.dataset.visit(0))).target
    scores = [Accuracy().score(Prediction(text), target) for text in ("The answer is (B).", "blue", "A", "A, B")]
    assert scores == [1, 1, 0, 0]


@pytest.mark.parametrize("options", [["≤5", "≥5"], ["<=5", "<5"], ["5", "−5"], ["5", ".5"], ["A-", "A+"]], ids=str)
def test_options_that_differ_only_in_a_sign_are_told_apart(options):
    assert [chosen_letters(f"It is {option}.", options) for option in options] == [["A"], ["B"]]


@pytest.mark.parametrize("options", [["$5", "€5"], ["C++", "C#"], ["2", "√2"], ["कि", "की"], ["←", "→"]], ids=str)
def test_options_that_differ_only_in_a_symbol_are_told_apart(options):
    assert [chosen_letters(f"{option}.", options) for option in options] == [["A"], ["B"]]


@pytest.mark.parametrize("text", ["It isn't red", "It is not a cat", "<5"])
def test_an_option_that_is_denied_or_gets_a_sign_is_not_chosen(text):
    assert chosen_letters(text, ["red", "cat", "5"]) == []

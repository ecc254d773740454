"""Chats that would lose their options, image or boxes, and records that only look like chats."""

import re
import warnings

import pytest
import yaml

from lit_mm.errors import DataError
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, Example
from tests.sources.examples.chats import png
from tests.support import chat

SEEN = {"image": "a.png"}
COLOURS = ["green", "blue"]
GUESS = {**SEEN, "prompt": "Q", "output": "A guess."}


def written(folder, files):
    return Example("", {"a.png": IMAGE, "b.png": IMAGE, **files}).write(folder)


def rows(folder, *records, name="t.jsonl"):
    content = {"0.png": png(), "0.json": records[0]} if name.endswith(".tar") else list(records)
    return written(folder, {name: content}) / name


def read(path, format=None, needs=(), **options):
    """The samples, and all that the user is told."""
    source = Source(str(path), **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        index = open_source(source, format, needs)[2]
        vouch_for(source, index, chosen=bool(format or needs))
    return list(index), " ".join(str(warning.message) for warning in told)


def advice(path, cause):
    """The settings that the refusal suggests, by key. A named task turns it into a warning."""
    with pytest.raises(DataError, match=re.escape(cause)) as refused:
        read(path)
    assert cause in read(path, needs=["turns"])[1]
    return {key: yaml.safe_load(text) for key, text in re.findall(r"`(\w+): ([^`]+)`", str(refused.value))}


def last_answers(samples):
    return [sample.turns[-1].text for sample in samples]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.tar"])
@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Which?", "options": COLOURS, "output": "B"},
        {"instruction": "Which?", "input": "Look.", "A": "green", "B": "blue", "output": "B"},
        {"question": "Which?", "options": {"A": "green", "B": "blue"}, "response": "B"},
        {"query": "Is it blue or green?", "choices": COLOURS, "response": "B"},
        {"prompt": "Which?", "options": COLOURS, "completion": "blue"},
        {"prompt": "Which?", "alternatives": COLOURS, "completion": "B"},
    ],
)
def test_options_beside_fields_are_refused_with_advice_that_works(tmp_path, record, name):
    path = rows(tmp_path, {**SEEN, **record}, name=name)
    fixes = advice(path, "seems to list options")
    (sample,), _ = read(path, columns=fixes["columns"])
    assert (sample.options, sample.correct, sample.hint) == (("green", "blue"), (1,), record.get("input", ""))
    samples, told = read(path, ignore=fixes["ignore"])
    assert len(samples[0].turns) == 2 and "options" not in told


def test_a_question_in_parquet_does_not_lose_its_options_to_its_output(tmp_path):
    path = rows(tmp_path, {**SEEN, "question": "Which?", "A": "green", "B": "blue", "output": "B"}, name="t.parquet")
    assert read(path, columns=advice(path, "seems to list options")["columns"])[0][0].correct == (1,)


@pytest.mark.parametrize("answer", ["B", "(b)", "It is cold. The answer is B.", "<answer>B</answer>", "1", "Blue."])
def test_options_beside_a_list_of_turns_are_refused_unless_the_question_shows_them(tmp_path, answer):
    path = rows(tmp_path, chat("Which?", answer, options=COLOURS, **SEEN))
    assert last_answers(read(path, **advice(path, "Write them into the question"))[0]) == [answer]
    shown = rows(tmp_path, chat("Which?\nA. green\nB. blue", answer, options=COLOURS, **SEEN), name="shown.jsonl")
    assert last_answers(read(shown)[0]) == [answer]


@pytest.mark.parametrize(
    "record",
    [
        chat("Green or blue?", "blue", options=COLOURS),
        chat("What?", "A dog.", candidates=["cat", "cow"]),
        chat("What?", "A dog.", options={"temperature": 0}),
        chat("Which letter?", "X", tags=["signs", "easy"]),
        chat("What is an image?", "A picture.", num_images=0, image_width=0),
        chat("What is <|image_pad|> for?", "Padding.", **SEEN),
        chat("A <mask> barks.", "<box>(1,2),(3,4)</box> ![](a.png)"),
    ],
)
def test_chats_that_lose_nothing_are_read(tmp_path, record):
    assert last_answers(read(rows(tmp_path, record))[0]) == [record["conversations"][1]["value"]]


@pytest.mark.parametrize("named", [{"image_id": "a"}, {"image_url": "a.png"}, {"photo": "a"}, {"frame": "a.png"}])
@pytest.mark.parametrize("record", [{"instruction": "What?", "output": "Blocks."}, chat("What?", "Blocks.")])
def test_an_image_under_an_unknown_name_is_refused_with_advice_that_works(tmp_path, record, named):
    path = rows(tmp_path, {**record, **named})
    fixes = advice(path, "seems to hold one")
    assert read(path, columns=fixes["columns"])[0][0].image.path.endswith("a.png")
    assert not read(path, ignore=fixes["ignore"])[0][0].images


def test_the_advice_on_a_weight_says_that_it_also_trains_answers_of_weight_0(tmp_path):
    record = chat("Q", "A", **SEEN)
    record["conversations"][1]["weight"] = 0.5
    with pytest.raises(DataError, match=r"write 1 or 0\. .*even those that it turns off"):
        read(rows(tmp_path, record))


@pytest.mark.parametrize(
    ("pairs", "as_fields"),
    [
        ([("False", "False"), ("True", "True")], False),
        ([("No, it is not.", False), ("Yes.", True)], False),
        ([("cat", 0), ("dog", 1)], True),
        ([("A cat.", 0), ("A cow.", 2), ("One cat.", 0)], True),
    ],
)
def test_a_label_that_repeats_the_answers_is_a_class(tmp_path, pairs, as_fields):
    records = [
        {**SEEN, "label": label, **({"prompt": f"Q{n}", "completion": text} if as_fields else chat(f"Q{n}", text))}
        for n, (text, label) in enumerate(pairs)
    ]
    samples, told = read(rows(tmp_path, *records))
    assert last_answers(samples) == [text for text, _ in pairs] and "`label` is taken for a class" in told
    assert all(sample.turns[-1].loss for sample in samples)


def test_two_labels_for_one_question_are_verdicts_and_the_note_names_a_way_out(tmp_path):
    path = rows(tmp_path, chat("Red?", "No.", label=False, **SEEN), chat("Red?", "Yes.", label=True, **SEEN))
    samples, told = read(path)
    assert last_answers(samples) == ["Yes."] and "`ignore: [label]`" in told
    assert last_answers(read(path, ignore=["label"])[0]) == ["No.", "Yes."]


def test_a_label_in_words_that_may_be_either_is_refused(tmp_path):
    path = rows(tmp_path, chat("So?", "Hardly.", label="False"), chat("And?", "Quite.", label="True"))
    assert len(read(path, ignore=advice(path, "may be a class")["ignore"])[0]) == 2
    assert last_answers(read(path, needs=["turns"])[0]) == ["Quite."]


@pytest.mark.parametrize("answer", [{"chosen": "Good.", "rejected": "Bad."}, {"output": "Good."}])
def test_a_folder_of_questions_is_read_as_chats_where_the_format_says_so(tmp_path, answer):
    rows(tmp_path, {**SEEN, "question": "What?", **answer})
    assert last_answers(read(tmp_path, "llava")[0]) == ["Good."]


def test_fractions_without_a_bbox_type_are_refused(tmp_path):
    def finding(name, **kind):
        objects = {"ref": ["cup"], "bbox": [[0.1, 0.2, 0.5, 0.5]], **kind}
        return rows(tmp_path, chat("<image>Find <ref-object>.", "<bbox>", objects=objects, **SEEN), name=name)

    advice(finding("bare.jsonl"), '`"bbox_type": "norm1"`')
    assert read(finding("a1.jsonl", bbox_type="norm1"))[0][0].objects[0].box == pytest.approx((4, 6, 20, 15))
    assert read(finding("a2.jsonl", bbox_type="real"))[0][0].objects[0].box == (0.1, 0.2, 0.5, 0.5)


@pytest.mark.parametrize(
    "record",
    [chat("Q", "Good.", **SEEN), {**SEEN, "caption": "Good."}, {**SEEN, "question": "Q", "answer": "Good."}],
)
@pytest.mark.parametrize("guess", [GUESS, {"question": "Q", "response": "A guess."}])
def test_a_log_of_guesses_beside_the_data_is_named_and_not_trained_on(tmp_path, record, guess):
    (sample,), told = read(written(tmp_path, {"t.jsonl": [record], "preds.jsonl": [guess]}))
    assert "Good." in repr(sample) and re.search("not used: the files .*preds.jsonl", told)


def test_the_task_chat_takes_the_fields_beside_captions(tmp_path):
    written(tmp_path, {"t.jsonl": [{**SEEN, "caption": "Good."}], "preds.jsonl": [GUESS]})
    assert last_answers(read(tmp_path, needs=["turns"])[0]) == ["A guess."]


def test_files_of_unlike_fields_are_named(tmp_path):
    written(tmp_path, {"t.jsonl": [{**SEEN, "query": "Q", "response": "Good."}], "preds.jsonl": [GUESS]})
    assert "unlike fields (preds.jsonl, t.jsonl)" in read(tmp_path)[1]


def test_a_class_in_parquet_is_a_rival_of_a_guess_and_a_topic_is_not(tmp_path):
    path = rows(tmp_path, {**GUESS, "label": "cat"}, name="t.parquet")
    with pytest.raises(DataError, match=r"`columns: {question: prompt, answer: output}`.*`ignore: \[prompt, output]`"):
        read(path)
    assert read(path, ignore=["prompt", "output"])[0][0].captions == ("cat",)
    assert last_answers(read(path, ignore=["label"])[0]) == ["A guess."]
    assert last_answers(read(rows(tmp_path, {**GUESS, "category": "easy"}, name="u.parquet"))[0]) == ["A guess."]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize(
    "more",
    [
        {"texts": [{"text": "OPEN", "box": [1, 2, 3, 4]}]},
        {"objects": [{"names": ["cup"], "x": 1, "y": 2, "w": 30, "h": 20, "object_id": 1}]},
    ],
)
def test_a_caption_stays_the_label_beside_lists_of_other_things(tmp_path, more, name):
    (sample,), told = read(rows(tmp_path, {**SEEN, "caption": "A sign.", **more}, name=name))
    assert sample.captions == ("A sign.",) and f"not used: the fields {next(iter(more))}" in told


def test_objects_beside_a_caption_are_read_once_their_class_is_named(tmp_path):
    objects = [{"names": ["cup"], "x": 1, "y": 2, "w": 30, "h": 20}]
    path = rows(tmp_path, {**SEEN, "caption": "A sign.", "objects": objects}, name="t.parquet")
    assert "`columns: {categories: FIELD}`" in read(path)[1]
    (found,) = read(path, columns={"categories": "names"})[0][0].objects
    assert (found.category, found.box) == ("cup", (1, 2, 31, 22))


@pytest.mark.parametrize(
    ("question", "answer", "cause"),
    [
        ("<image>What is <bbox_location0>?", "It is <bbox_location1>", "placeholder <bbox_location0>"),
        ("<image>Find it.", "<box>", "placeholder <box>"),
        ("<image>What is <mask><pos>?", "A cup.", "placeholder <mask><pos>"),
        ("<image>What is <region_fea>?", "A cup.", "placeholder <region_fea>"),
        ("<|image|>What?", "A cup.", "another model's marker"),
        ("<|vision_start|><|image_pad|><|vision_end|>What?", "A cup.", "another model's marker"),
        ("What?\n<start_of_image>", "A cup.", "another model's marker"),
        ("[IMG]What? <IMAGE>", "A cup.", "another model's marker"),
        ("(<image>./</image>)\nWhat?", "A cup.", "another model's marker"),
    ],
)
def test_tags_of_other_models_are_refused_with_advice_that_works(tmp_path, question, answer, cause):
    path = rows(tmp_path, chat(question, answer, **SEEN))
    (sample,), told = read(path, **advice(path, cause))
    assert [turn.text for turn in sample.turns] == [question, answer] and not told


def test_an_image_in_markdown_is_refused_with_advice_that_works(tmp_path):
    path = rows(tmp_path, chat("![](a.png) What?", "A cup."))
    assert not read(path, **advice(path, "Write it as <img>a.png</img>"))[0][0].images
    assert read(rows(tmp_path, chat("<img>a.png</img> What?", "A cup."), name="u.jsonl"))[0][0].images


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "20 10\n60 50\n30 30\n", "rows of numbers"),
        ("a.txt", "3\n20.5,10\n60,50\n30,30\n", "rows of numbers"),
        ("a.txt", "traffic light red 20 10 60 50\n", "rows of numbers"),
        ("a.json", {"objects": [{"name": "red", "left": 20, "top": 10, "w": 4, "h": 4}]}, "holds coordinates"),
        ("a.json", {"faces": [{"x": 20, "y": 10, "width": 4, "height": 4}]}, "holds coordinates"),
    ],
)
def test_points_and_named_boxes_do_not_become_text(tmp_path, name, content, cause):
    written(tmp_path, {name: content})
    with pytest.raises(DataError, match=cause):
        read(tmp_path)
    assert len(read(tmp_path, "captions" if name == "a.txt" else "ocr")[0]) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "20 10"), ("a.txt", "Won the cup in 1990, 1991, 1992, 1993"), ("a.json", {"bars": [{"x": 1, "y": 2}]})],
)
def test_text_and_charts_with_numbers_are_read(tmp_path, name, content):
    assert len(read(written(tmp_path, {name: content}))[0]) == 1

"""Preference pairs as trainers write them, read for the task `preference`."""

import json
import warnings

import numpy as np
import pytest

from lit_mm.conversation import Picture
from lit_mm.errors import BadSample, DataError, EmptyAnswer, SameAnswers
from lit_mm.sources.opening import open_source, remarks, vouch_for
from lit_mm.sources.source import Source
from lit_mm.tasks.preference import Preference
from tests.sources.examples import encoded
from tests.sources.examples.chats import ASK, NO, PAIRS, YES, said, turn
from tests.support import dump, picture, write_json

RED = ["a.png", "Red?"], ["Yes."], ["No."]


def opened(path, format=None, **options):
    source = Source(str(path), **options)
    index = open_source(source, format, Preference.needs)[2]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        vouch_for(source, index)
    return index


def pair_of(sample):
    """The parts of the prompt, of the chosen answer and of the rejected one, as they carry a loss."""

    def parts(side, answering):
        turns = [turn for turn in side.turns if (turn.role == "assistant" and turn.loss) == answering]
        return [part.image.name if isinstance(part, Picture) else part for turn in turns for part in turn.parts]

    chosen, rejected = Preference(prompts=["Describe."])(sample, np.random.default_rng(0)).sides()
    assert parts(chosen, False) == parts(rejected, False)
    return parts(chosen, False), parts(chosen, True), parts(rejected, True)


@pytest.fixture
def index_of(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "b.png", seed=1)

    def read(content, name="pairs.jsonl", **options):
        (tmp_path / name).write_bytes(encoded(name, content))
        return opened(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("file", ["pairs.jsonl", "pairs.parquet"])
@pytest.mark.parametrize("layout", PAIRS)
def test_each_layout_gives_the_same_pair(index_of, layout, file):
    index = index_of([{**PAIRS[layout], "images": ["a.png"]}], file)
    assert [pair_of(sample) for sample in index] == [RED]
    assert list(index.summary.unused_fields) == ["prompt"] * (layout == "repeated")  # There `messages` has it too.
    assert not list(remarks(index.summary))


@pytest.mark.parametrize("file", ["pairs.jsonl", "pairs.parquet", "keyed.json", "pairs.csv"])
def test_any_two_columns_are_whole_answers_even_where_they_begin_alike(index_of, file):
    record = {"photo": "a.png", "good": "A red box. ", "bad": "A blue box."}
    content = {"keyed.json": {"7": record}, "pairs.csv": "photo;good;bad\r\na.png;A red box.;A blue box.\r\n"}
    index = index_of(content.get(file, [record]), file, columns={"image": "photo", "chosen": "good", "rejected": "bad"})
    assert [pair_of(sample) for sample in index] == [(["a.png", "Describe."], ["A red box."], ["A blue box."])]


def test_the_column_that_is_named_as_the_prompt_outranks_the_usual_ones(index_of):
    record = {"image": "a.png", "question": "Unused?", "ask": "Red?", "answer": "Yes.", "wrong": "No."}
    index = index_of([record], columns={"prompt": "ask", "chosen": "answer", "rejected": "wrong"})
    assert pair_of(index[0]) == RED and list(index.summary.unused_fields) == ["question"]


@pytest.mark.parametrize("format", [None, "captions"])
def test_each_pair_of_an_image_is_a_sample(index_of, format):
    rows = [{"image": "a.png", "caption": "Red.", "negative_caption": wrong} for wrong in ("Blue.", "Green.")]
    index = index_of(rows, format=format)
    assert [pair_of(sample)[2] for sample in index] == [["Blue."], ["Green."]]
    assert [sample.key for sample in index_of(rows[::-1], "turned.jsonl", format=format)] == [
        index[1].key,
        index[0].key,
    ]


def test_a_list_of_negatives_gives_a_pair_for_each_and_lists_that_do_not_match_are_refused(index_of):
    record = {"image": "a.png", "caption": "Red.", "negative_captions": ["Blue.", "Green.", "Grey."]}
    assert [pair_of(sample)[1:] for sample in index_of([record])] == [
        (["Red."], [t]) for t in record["negative_captions"]
    ]
    with pytest.raises(DataError, match="line 1: the 2 texts of `caption` cannot be paired with the 3"):
        index_of([{**record, "caption": ["Red.", "Pink."]}], "uneven.jsonl")


def test_earlier_rounds_and_calls_that_both_answers_share_are_prompt(index_of):
    call = said("function_call", json.dumps({"name": "zoom", "arguments": {}}))
    turns = [said("human", "Hello."), said("gpt", "Hi."), said("human", "Red?"), call, said("observation", "smooth")]
    (sample,) = index_of([{"conversations": turns, "chosen": said("gpt", "Yes."), "rejected": said("gpt", "No.")}])
    assert pair_of(sample) == (["Hello.", "Hi.", "Red?", "smooth"], ["Yes."], ["No."])


def shown(name):
    return turn("user", [{"type": "image", "image": name}, {"type": "text", "text": "Red?"}])


@pytest.mark.parametrize(
    ("record", "error", "cause"),
    [
        ({"prompt": "Red?", "chosen": "Yes.", "rejected": " Yes.\n"}, SameAnswers, "are the same"),
        ({"chosen": "Red? Yes.", "rejected": "Red? Yes."}, SameAnswers, "are the same"),
        ({"prompt": "Red?", "chosen": "", "rejected": "No."}, EmptyAnswer, "chosen answer is empty"),
        ({"chosen": "", "rejected": "No."}, EmptyAnswer, "chosen answer is empty"),
        ({"prompt": "Red?", "chosen": "Yes.", "rejected": " "}, EmptyAnswer, "rejected answer is empty"),
        ({"image": "a.png", "caption": "Red.", "negative_caption": None}, EmptyAnswer, "rejected answer is empty"),
        ({"messages": [turn("user", "Red?"), YES]}, EmptyAnswer, "empty or missing"),
        ({"prompt": "Red?", "chosen": "Yes.", "rejected": "No.", "label": False}, BadSample, "not to train on"),
        ({"chosen": [turn("user", "Red?"), YES], "rejected": [turn("user", "Blue?"), NO]}, BadSample, "another prompt"),
        ({"chosen": [shown("a.png"), YES], "rejected": [shown("b.png"), NO]}, BadSample, "another prompt"),
        (
            {"chosen": [shown("a.png"), YES], "rejected": [turn("system", "Lie."), shown("a.png"), NO]},
            BadSample,
            "another prompt",
        ),
    ],
)
def test_what_is_no_pair_is_a_bad_sample_and_spares_the_rest_of_its_file(index_of, record, error, cause):
    good, bad = index_of([{**PAIRS["trl_text"], "image": "a.png"}, record])
    assert pair_of(good) == RED
    with pytest.raises(error, match=cause):
        pair_of(bad)


def test_rejected_images_must_be_the_chosen_ones_and_a_margin_is_named(index_of):
    record = {"messages": [ASK, YES], "rejected_response": "No.", "images": ["a.png"], "margin": 0.5}
    assert list(index_of([{**record, "rejected_images": ["a.png"]}]).summary.unused_fields) == ["margin"]
    other = [{**record, "rejected_images": ["b.png"]}]
    with pytest.raises(DataError, match=r"line 1: `rejected_images` differs.*`ignore: \[rejected_images\]`"):
        index_of(other, "other.jsonl")
    assert pair_of(index_of(other, "other.jsonl", ignore=["rejected_images"])[0]) == RED


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"photo": "a.png"}, "'photo' seems to hold one"), ({"options": ["red", "blue"]}, "seems to list options")],
)
def test_an_image_or_options_that_the_prompt_would_lack_are_refused_as_in_a_chat(index_of, fields, cause):
    with pytest.raises(DataError, match=cause):
        index_of([{"prompt": "Which colour?", "chosen": "A", "rejected": "B", **fields}])


def test_labelled_single_answers_are_refused_with_the_way_to_train_on_them(index_of):
    with pytest.raises(DataError, match=r"holds no rejected answers.*KTO.*`task: chat`"):
        index_of([{"prompt": "Red?", "completion": "Yes.", "label": True}])


@pytest.mark.parametrize("path", ["", "dataset_info.json", "ranked.json"])
def test_dataset_info_chooses_the_ranked_files_and_names_their_columns(tmp_path, path):
    picture(tmp_path / "a.png")
    write_json(tmp_path / "ranked.json", [{"q": "<image>Red?", "good": "Yes.", "bad": "No.", "pics": ["a.png"]}])
    write_json(tmp_path / "plain.json", [PAIRS["trl_text"]])
    columns = {"prompt": "q", "chosen": "good", "rejected": "bad", "images": "pics"}
    ranked = {"file_name": "ranked.json", "ranking": True, "columns": columns, "num_samples": 5}
    others = {"plain": {"file_name": "plain.json"}, "remote": {"hf_hub_url": "a/b", "ranking": True}}
    write_json(tmp_path / "dataset_info.json", {"ranked": ranked, **others})
    index = opened(tmp_path / path)
    assert [pair_of(sample) for sample in index] == [RED] and "num_samples is not used" in next(remarks(index.summary))
    assert list(index.summary.unused_files) == ["plain.json"] * (not path)
    write_json(tmp_path / "dataset_info.json", {"ranked": {**ranked, "tags": {"user_tag": "gpt"}}})
    with pytest.raises(DataError, match=r"dataset_info\.json, on ranked\.json: `user_tag` is 'gpt'"):
        opened(tmp_path / path)


def test_a_changed_rejected_answer_changes_the_fingerprint(index_of):
    first, second = (index_of([{**PAIRS["trl_text"], "rejected": text}], f"{text}.jsonl") for text in ("No", "Never"))
    assert first.summary.fingerprint != second.summary.fingerprint


def test_the_public_pairs_are_read_as_their_files_have_them(data):
    rows = [
        row for file in sorted((data / "sugar-crepe").glob("*.json")) for row in json.loads(file.read_text()).values()
    ]
    found = dump(data / "sugar-crepe", "--images", data / "coco/val2017", "--format", "preferences")
    assert [(pair["captions"], pair["rejected"][0]["text"]) for pair in found] == [
        ([row["caption"].strip()], row["negative_caption"].strip()) for row in rows
    ]
    assert len({pair["key"] for pair in found}) == 305
    records = json.loads((data / "llamafactory-turns/data/dpo_en_demo.json").read_text())
    assert [pair_of(sample)[1:] for sample in opened(data / "llamafactory-turns")] == [
        ([record["chosen"]["value"]], [record["rejected"]["value"]]) for record in records
    ]

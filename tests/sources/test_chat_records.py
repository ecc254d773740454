"""Chats as trainers and APIs write them, read into samples."""

import json
import re
import warnings

import pytest
import yaml

from lit_mm.errors import DataError
from lit_mm.samples import Message, ToolCall
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import encoded
from tests.sources.examples.chats import ASK, CALL, IMAGE_PARTS, NO, PAIRS, WITH_TOOLS, YES, ZOOM, png, said, turn
from tests.support import picture


def opened(path, **options):
    source = Source(str(path), **options)
    index = open_source(source)[2]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        vouch_for(source, index)
    return index


@pytest.fixture
def index_of(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "b.png", (80, 20))

    def read(content, name="chat.jsonl", **options):
        (tmp_path / name).write_bytes(encoded(name, content))
        return opened(tmp_path / name, **options)

    return read


@pytest.fixture
def read(index_of):
    """The sample of one record, of which every field must have been used."""

    def one(record, name="chat.jsonl"):
        index = index_of([record], name)
        assert not index.summary.unused_fields
        (sample,) = index
        return sample

    return one


def dialogue(sample):
    return [(message.role, message.text) for message in sample.turns]


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_each_way_of_writing_a_call_gives_the_same_turns(read, name, suffix):
    record = WITH_TOOLS[name]
    if suffix == "parquet" and name in ("anthropic", "openai_responses", "typed_values"):
        record = {**record, "messages": json.dumps(record["messages"])}  # A column cannot mix text and lists.
    sample = read(record, f"chat.{suffix}")
    assert dialogue(sample) == [("user", "Look."), ("assistant", ""), ("tool", "smooth"), ("assistant", "Yes.")]
    (call,) = sample.turns[1].calls
    assert (call.name, call.arguments, call.id) == ("zoom", '{"factor": 2}', sample.turns[2].call_id)
    assert list(map(json.loads, sample.tools)) == [{"type": "function", "function": ZOOM}]


def test_calls_written_as_turns_join_the_answer_before_them(read):
    call = turn("tool_call", json.dumps(CALL))
    replies = [turn("tool", "<image>"), turn("tool", {"edges": "smooth"})]
    sample = read({"messages": [ASK, turn("assistant", "Wait."), call, call, *replies], "images": ["a.png", "b.png"]})
    assert sample.turns[1] == Message("assistant", "Wait.", calls=(ToolCall("zoom", '{"factor": 2}'),) * 2)
    assert dialogue(sample)[2:] == [("tool", "<image>"), ("tool", '{"edges": "smooth"}')]
    assert [image.name for image in sample.images] == ["a.png", "b.png"]


def test_a_thought_and_tags_may_stand_around_a_sharegpt_call(read):
    value = f"<think>Closer.</think>\n<tool_call>{json.dumps(CALL)}</tool_call>"
    answer = read({"conversations": [said("human", "Look."), said("function_call", value)]}).turns[1]
    assert answer == Message("assistant", "<think>Closer.</think>\n", calls=(ToolCall("zoom", '{"factor": 2}'),))


def test_parquet_does_not_give_a_call_the_arguments_of_another(read):
    calls = [{"function": CALL}, {"function": {"name": "pan", "arguments": {"to": "left"}}}]
    sample = read({"messages": [turn("user", "Look."), turn("assistant", None, tool_calls=calls)]}, "chat.parquet")
    assert [call.arguments for call in sample.turns[1].calls] == ['{"factor": 2}', '{"to": "left"}']


@pytest.mark.parametrize(
    "answer",
    [
        *([turn("assistant", "Yes.", **{name: "It is."})] for name in ("reasoning_content", "reasoning", "thinking")),
        [turn("assistant", [{"type": "thinking", "thinking": "It is."}, {"type": "text", "text": "Yes."}])],
        [turn("assistant", [{"type": "reasoning", "value": "It is."}, {"type": "text", "value": "Yes."}])],
        [{"role": "model", "parts": [{"text": "It is.", "thought": True}, {"text": "Yes."}]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "It is."}]}, YES],
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(read, answer):
    sample = read({"messages": [turn("user", "Red?"), *answer]})
    assert sample.turns[1:] == (Message("assistant", "Yes.", reasoning="It is."),)


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("loss", False, True),
        ("weight", 0, 1),
        ("loss_weight", 0.0, 1.0),
        ("train", "false", None),
        ("masked", True, False),
    ],
)
def test_a_flag_turns_off_the_loss_of_its_answer_alone(read, name, off, on):
    messages = [turn("user", "Red?", **{name: off}), {**NO, name: off}, turn("user", "Sure?"), {**YES, name: on}]
    assert [message.loss for message in read({"messages": messages}).turns[1::2]] == [False, True]


@pytest.mark.parametrize(
    ("record", "name", "verdicts"),
    [
        ({"messages": [ASK, YES]}, "label", (False, True)),
        ({"instruction": "Red?", "output": "Yes."}, "kto_tag", (0, 1)),
        ({"prompt": [ASK], "completion": [YES]}, "label", (0, 1)),
    ],
)
def test_a_record_whose_only_answer_is_undesirable_is_left_out_and_counted(index_of, record, name, verdicts):
    index = index_of([{**record, "id": n, "image": "a.png", name: verdict} for n, verdict in enumerate(verdicts)])
    assert [(sample.key, sample.turns[-1].loss) for sample in index] == [("1", True)]
    assert index.summary.notes["records whose only answer is undesirable are left out"] == 1


def test_an_undesirable_last_answer_carries_no_loss(read):
    sample = read({"messages": [ASK, YES, turn("user", "Sure?"), NO], "label": False, "image": "a.png"})
    assert [message.loss for message in sample.turns[1::2]] == [True, False]


def test_a_class_number_is_no_verdict(index_of):
    index = index_of([{"messages": [ASK, YES], "label": 0, "image": "a.png"}])
    assert index[0].turns[-1].loss and list(index.summary.unused_fields) == ["label"]


@pytest.mark.parametrize("name", PAIRS)
def test_the_chosen_answer_is_the_last_turn_and_the_rejected_one_is_kept(index_of, name):
    (sample,) = index_of([{**PAIRS[name], "images": ["a.png"]}])
    assert dialogue(sample) == [("user", "<image>Red?"), ("assistant", "Yes.")]
    assert sample.rejected == (Message("assistant", "No."),) and len(sample.images) == 1


@pytest.mark.parametrize("name", IMAGE_PARTS)
def test_each_spelling_of_an_image_part_gives_the_image(read, name):
    sample = measure(read({"messages": [turn("user", [IMAGE_PARTS[name], {"type": "text", "value": "Red?"}]), YES]}))
    assert [image.size for image in sample.images] == [(40, 30)]
    assert texts(sample.turns) == ["<image>Red?", "Yes."]


@pytest.mark.parametrize(
    ("question", "more", "text"),
    [
        (turn("user", "<image2> or <image1>?"), {"images": ["a.png", "b.png"]}, "<image> or <image>?"),
        (turn("user", "<img>b.png</img> or <img>a.png</img>?"), {}, "<image> or <image>?"),
        (turn("user", "Which?", images=["b.png", "a.png"]), {}, "<image><image>Which?"),
        (turn("user", [{"type": "image", "index": n} for n in (1, 0)]), {"images": ["a.png", "b.png"]}, "<image>" * 2),
    ],
)
def test_images_come_in_the_order_of_their_tags(read, question, more, text):
    sample = read({"messages": [question, turn("assistant", "<img>a chart.png</img>")], **more})
    assert [image.name for image in sample.images] == ["b.png", "a.png"]
    assert texts(sample.turns) == [text, "<img>a chart.png</img>"]


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Say.\nRed?", "response": "Yes.", "history": [["Hello.", "Ask."]]},
        {"instruction": "Say.", "input": "Red?", "output": "Yes.", "history": '[["Hello.", "Ask."]]'},
        {"conversation": [{"human": "Hello.", "assistant": "Ask."}, {"human": "Say.\nRed?", "assistant": "Yes."}]},
        {"texts": [{"user": "Hello.", "assistant": "Ask."}, {"user": "Say.\nRed?", "assistant": "Yes."}]},
    ],
)
def test_turns_that_are_fields_come_in_order(read, record):
    sample = read({**record, "system": "Be brief."})
    assert [role for role, _ in dialogue(sample)] == ["system", "user", "assistant", "user", "assistant"]
    assert texts(sample.turns) == ["Be brief.", "Hello.", "Ask.", "Say.\nRed?", "Yes."]


def test_columns_that_name_the_answer_keep_a_record_a_question(index_of):
    record = {"image": "a.png", "instruction": "Red?", "output": "Yes."}
    (sample,) = index_of([record], columns={"question": "instruction", "answer": "output"})
    assert (sample.question, sample.turns) == ("Red?", ())


def test_options_that_a_query_does_not_show_are_refused_with_advice_that_works(index_of):
    record = {"image": "a.png", "query": "Which?", "response": "B", "options": ["red", "blue"]}
    with pytest.raises(DataError, match=r"columns: \{question: query, answer: response\}.*ignore: \[options\]"):
        index_of([record])
    assert index_of([record], columns={"question": "query", "answer": "response"})[0].correct == (1,)
    assert texts(index_of([record], ignore=["options"])[0].turns) == ["Which?", "B"]


def finding(objects, answer="<bbox>", question="<image>Find the <ref-object>.", images=("a.png",)):
    messages = [turn("user", question), turn("assistant", answer)]
    return {"messages": messages, "images": list(images), "objects": objects}


@pytest.mark.parametrize(
    "objects",
    [
        {"ref": ["cup"], "bbox": [[4, 6, 20, 15]]},
        {"ref": ["cup"], "bbox": [[0.1, 0.2, 0.5, 0.5]], "bbox_type": "norm1", "image_id": [0]},
        json.dumps([{"caption": "cup", "bbox": [100, 200, 500, 500], "bbox_type": "norm_1000", "image": 0}]),
    ],
)
@pytest.mark.parametrize("embedded", [False, True])
def test_objects_fill_their_placeholders_in_pixels(read, objects, embedded):
    record = finding(objects, images=[{"bytes": png(), "path": None}] if embedded else ["a.png"])
    sample = measure(read(record, "chat.parquet" if embedded else "chat.jsonl"))
    assert texts(sample.turns) == ["<image>Find the cup.", "<boxes>"] and sample.turns[1].boxes == ((0,),)
    assert [item.box for item in sample.objects] == [pytest.approx((4, 6, 20, 15))]


def test_a_run_of_boxes_is_one_list_and_two_numbers_are_a_point(read):
    objects = {"ref": ["cup"], "bbox": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10], [2, 2, 4, 4]]}
    sample = read(finding(objects, "<bbox><bbox>, at <bbox>, on <bbox>"))
    assert sample.turns[1] == Message("assistant", "<boxes>, at <points>, on <boxes>", ((0, 1), (2,)), ((0,),))
    assert sample.points == ((9, 10),) and sample.objects[2].box == (2, 2, 4, 4)


def asking(*parts):
    return {"messages": [turn("user", list(parts)), YES]}


ONE_BOX = {"ref": ["cup"], "bbox": [[1, 2, 3, 4]]}
TWO_IMAGES = {"question": "<image><image>Find the <ref-object>.", "images": ["a.png", "b.png"]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (asking({"type": "text", "words": "Red?"}), "a text part has no text"),
        (asking({"type": "image", "where": "a.png"}), "an image part names no image"),
        (asking({"words": "Red?"}), "a part has no `type`"),
        (asking({"type": "input_audio", "input_audio": {"data": ""}}), "audio cannot be read"),
        (asking({"inline_data": {"mime_type": "audio/wav", "data": "AAAA"}}), "audio cannot be read"),
        ({"messages": [ASK, turn("tool_call", "zoom(2)")]}, "a tool call must be JSON"),
        ({"messages": [ASK, turn("assistant", "", function_call={**CALL, "arguments": "{2"})]}, "a JSON object"),
        ({"messages": [ASK, {**YES, "loss": False}, turn("tool_call", CALL)]}, "only one is trained on"),
        ({"query": "Red?", "response": ["Yes.", "No."]}, "lists 2 answers"),
        (finding(ONE_BOX, "<bbox><bbox>"), "2 <bbox> placeholders, and `objects` fills 1"),
        (finding(ONE_BOX, **TWO_IMAGES), "belongs to image 0, and would be drawn on image 1"),
        (finding({**ONE_BOX, "image_id": [1]}, **TWO_IMAGES), "only a record's first image"),
        (finding({**ONE_BOX, "bbox_type": "norm1"}), "run from 0 to 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_place_and_cause(index_of, record, cause):
    with pytest.raises(DataError, match=rf"chat\.jsonl, line 1: .*{re.escape(cause)}"):
        index_of([record])


@pytest.mark.parametrize(
    "more",
    [
        {"messages": [ASK, {**YES, "weight": 0.5}]},
        {"messages": [ASK, {**YES, "train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}]},
        {"messages": [ASK, turn("assistant", [{"type": "text", "text": "Yes.", "weight": 2}])]},
        {"audios": ["a.wav"]},
        {"tools": "zoom: enlarges the image"},
        {"tools": [{"type": "web_search"}]},
        {"kto_tag": "maybe"},
        {"chosen": "Perhaps."},
        {"rejected_messages": [turn("user", "Blue?"), NO]},
    ],
)
def test_ignoring_a_refused_field_as_advised_reads_the_rest(index_of, more):
    record = {"messages": [ASK, YES], "image": "a.png", **more}
    with pytest.raises(DataError) as refused:
        index_of([record])
    advice = yaml.safe_load(re.search(r"set `(ignore: .*?)`", str(refused.value))[1])
    (sample,) = index_of([record], **advice)
    assert sample.turns == (Message("user", "<image>Red?"), Message("assistant", "Yes."))


def test_each_caption_of_an_image_keeps_its_own_negative(index_of):
    rows = {
        "3": {"filename": "a.png", "caption": "One.", "negative_caption": "Not one."},
        "4": {"filename": "b.png", "caption": "Two.", "negative_caption": "Not two."},
        "5": {"filename": "a.png", "caption": "Three."},
        "6": {"filename": "a.png", "caption": "Four.", "negative_caption": "Not four."},
    }
    found = [(sample.key, sample.captions, texts(sample.rejected)) for sample in index_of(rows, "keyed.json")]
    assert found == [("3", ("One.", "Three.", "Four."), ["Not one.", "", "Not four."]), ("4", ("Two.",), ["Not two."])]


def test_records_may_be_keyed_by_their_image_and_too_large_to_peek_at(index_of):
    rows = {"a.png": {"caption": "One."}, "b.png": {"caption": "Two. " * 300_000}}
    assert [(sample.image.name, sample.captions[0][:4]) for sample in index_of(rows, "keyed.json")] == [
        ("a.png", "One."),
        ("b.png", "Two."),
    ]


def test_sugar_crepe_keeps_every_pair(data):
    folder = data / "sugar-crepe"
    index = opened(folder, images=str(data / "coco" / "val2017"))
    rows = [row for file in folder.glob("*.json") for row in json.loads(file.read_text()).values()]
    pairs = [
        (sample.image.name, caption, negative.text)
        for sample in index
        for caption, negative in zip(sample.captions, sample.rejected, strict=True)
    ]
    assert sorted(pairs) == sorted((r["filename"], r["caption"].strip(), r["negative_caption"].strip()) for r in rows)
    assert not index.summary.missing_images


def test_llamafactory_turns_are_read_whole(data):
    folder = data / "llamafactory-turns"
    index = opened(folder)
    assert not index.summary.unused_fields and not index.summary.missing_images
    assert len(index) == sum(len(opened(file)) for file in folder.glob("data/*.json*")) == 60
    written = "".join(file.read_text(encoding="utf-8") for file in folder.glob("data/*.json*"))
    turns = [message for sample in index for message in sample.turns]
    assert sum(len(message.calls) for message in turns) == len(re.findall('"(function|tool)_call"', written))
    assert sum(bool(message.reasoning) for message in turns) == written.count('"type": "reasoning"')
    assert sum(bool(sample.rejected) for sample in index) == 12
    assert all(message.text or message.calls for message in turns)


def test_a_chat_that_was_always_read_alike_has_the_fingerprint_that_checkpoints_hold(shapes):
    assert opened(shapes / "cauldron_texts/train.parquet").summary.fingerprint == "73a14be7fc3066adc0cd03e1947fd339"


def test_a_pair_that_calls_its_prompt_a_question_is_a_chat_whose_rejected_answer_is_named(index_of, tmp_path):
    (sample,) = index_of([{"image": "a.png", "question": "Red?", "chosen": "Yes.", "rejected": "No."}])
    assert (sample.turns[-1].text, sample.rejected[0].text) == ("Yes.", "No.")
    source = Source(str(tmp_path / "chat.jsonl"))
    with pytest.warns(UserWarning, match="not trained on. For that, set `task: preference`"):
        vouch_for(source, open_source(source)[2])


def test_a_first_line_of_several_megabytes_does_not_hide_the_format(index_of):
    (sample,) = index_of([{"image": "a.png", "query": "Say it.", "response": "word " * 600_000}])
    assert len(sample.turns[-1].text) > 2_900_000

from collections import Counter

import pytest

from lit_mm.conversation import Picture
from lit_mm.errors import BadSample, ConfigError
from lit_mm.runtime.seeding import generator
from lit_mm.samples import Answer, ImageRef, Message, Sample
from lit_mm.tasks import Caption, Chat, Vqa
from lit_mm.tasks.prompts import load_prompts
from tests.support import batches, chat, module, picture, supervised, write_json

A, B = ImageRef("a"), ImageRef("b")


def talk(*turns, images=(), **options):
    sample = Sample("k", images, turns=tuple(Message(*turn.split(":", 1)) for turn in turns))
    found = Chat(**options)(sample, generator(0)).turns
    return [[part.image if isinstance(part, Picture) else part for part in turn.parts] for turn in found]


def test_each_marker_takes_the_next_image_and_the_newline_beside_it():
    assert talk("user:x\n<image>\ny", "assistant:a", "user:z<image>", "assistant:b", images=(A, B)) == [
        ["x", A, "y"],
        ["a"],
        ["z", B],
        ["b"],
    ]


def test_images_without_markers_go_before_the_first_user_text():
    assert talk("system:s", "user:x", "assistant:a", images=(A, B)) == [["s"], [A, B, "x"], ["a"]]


def test_a_leading_answer_and_a_trailing_question_are_dropped_except_in_prediction():
    turns = "assistant:hello", "user:x", "assistant:a", "user:y"
    assert talk(*turns) == [["x"], ["a"]]
    assert talk(*turns, stage="predict") == [["x"], ["a"], ["y"], []]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (["user:<image><image>", "assistant:a"], "2 <image> markers, and the record has 1"),
        (["user:x", "user:y", "assistant:a"], "two user turns"),
        (["user:x", "assistant:a", "assistant:b"], "two assistant turns"),
        (["user:x"], "no answer"),
    ],
)
def test_a_broken_conversation_is_a_bad_sample(turns, cause):
    with pytest.raises(BadSample, match=cause):
        talk(*turns, images=(A,))


def test_answers_are_drawn_by_weight_and_all_are_references():
    sample = Sample("k", (A,), question="Q?", answers=(Answer("a", 0.8), Answer("b", 0.2), Answer("c", 0.0)))
    drawn = [Vqa("Be short.")(sample, generator(n)) for n in range(1000)]
    counts = Counter(conversation.turns[1].parts[0] for conversation in drawn)
    assert set(counts) == {"a", "b"} and counts["a"] == pytest.approx(800, abs=50)
    assert drawn[0].turns[0].parts[1] == "Q?\nBe short." and drawn[0].references == sample.answers[:2]


def test_split_lines_makes_each_line_a_caption():
    sample = Sample("k", (A,), captions=(" one \n\ntwo", "three"))
    assert {Caption(split_lines=True)(sample, generator(n)).turns[1].parts[0] for n in range(40)} == {
        "one",
        "two",
        "three",
    }


@pytest.fixture
def llava(tmp_path):
    picture(tmp_path / "a.png")
    return write_json(tmp_path / "llava.json", [chat("Own question\n<image>", " a red box ", image="a.png")])


def first_row(entry, **options):
    data = module(train={"e": entry}, batch_size=1, pad_to=1, **options)
    (batch,) = batches(data, 1)
    return data.tokenizer.decode(batch.input_ids[0]).replace("<image>" * 4, "<image>"), supervised(
        data.tokenizer, batch.labels[0]
    )


def test_pretrain_is_image_newline_caption_end(llava):
    assert first_row({"path": llava, "task": "pretrain"}) == ("<image>\na red box<|im_end|>", ["a red box<|im_end|>"])


def test_megatrons_prompts_file_serves_and_an_entry_overrides_it(tmp_path, llava):
    lists = {
        "Captioning": {"raw": ["From the file"], "llava": ["x"]},
        "CaptioningPretraining": {"llava": ["<image>\nCaption it"]},
        "VQA": {"raw": ["{}"]},
    }
    prompts = write_json(tmp_path / "prompts.json", lists)
    assert load_prompts(str(prompts))["caption"] == ("Caption it",)
    entry = {"path": llava, "task": {"name": "pretrain", "chat_format": True}}
    assert "user\n<image>\nFrom the file<|im_end|>" in first_row(entry, prompts=str(prompts))[0]
    assert (
        "[INST] <image>\n{Mine} [/INST]"
        in first_row({**entry, "prompts": ["{Mine}"], "template": "mistral"}, prompts=str(prompts))[0]
    )


def test_a_misspelt_list_in_a_prompts_file_is_refused(tmp_path):
    (tmp_path / "p.yaml").write_text("captoin: [Hi]")
    with pytest.raises(ConfigError, match=r"p\.yaml.*Did you mean 'caption'"):
        load_prompts(str(tmp_path / "p.yaml"))

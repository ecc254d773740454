"""Chats with tools, reasoning and loss flags, and texts that are too long, in real batches."""

import json

import pytest

from lit_mm.batches import encoder
from lit_mm.errors import ConfigError
from tests.support import answers, batches, module, perfect, picture, supervised, warm_python, write_json
from tests.text.test_spans import AGENT, CALL, TEMPLATES, TOOLS, calls, replies, says

ZOOM = '<tool_call>\n{"name": "zoom", "arguments": {"factor": 2}}\n</tool_call><|im_end|>'
LONG = "what is this " * 30


def first(path, entry=None, **options):
    data = module(train={"c": {"path": str(path), **(entry or {})}}, batch_size=1, pad_to=1, **options)
    (batch,) = batches(data, 1)
    return data.tokenizer.decode(batch.input_ids[0]), supervised(data.tokenizer, batch.labels[0])


def written(folder, messages, **fields):
    picture(folder / "a.png")
    return write_json(folder / "chat.jsonl", [{"messages": messages, **fields}])


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("tools_and_reasoning/call.jsonl", [f"I will look.\n{ZOOM}"]),
        ("tools_and_reasoning/reasoning.jsonl", ["<think>\nOne is red and one is blue.\n</think>\n\nTwo.<|im_end|>"]),
        ("tools_and_reasoning/sharegpt.json", [ZOOM, "No.<|im_end|>"]),
        ("turn_loss_flags/loss.jsonl", ["Two.<|im_end|>", "Blue.<|im_end|>"]),
        ("turn_loss_flags/weight.jsonl", ["Two.<|im_end|>", "Blue.<|im_end|>"]),
        ("preference_pairs/single.json", ["Blue.<|im_end|>"]),
        ("preference_pairs/multi.json", ["Ask away.<|im_end|>", "Blue.<|im_end|>"]),
        ("preference_pairs/swift.jsonl", ["Blue.<|im_end|>"]),
    ],
)
def test_the_labels_are_what_the_assistant_is_to_learn(shapes, file, expected):
    text, labels = first(shapes / file)
    assert labels == expected
    assert ('"parameters"' in text) == file.endswith(("call.jsonl", "sharegpt.json"))
    assert ("smooth edges" in text) == file.endswith("sharegpt.json")


@pytest.mark.parametrize(
    "file",
    ["dpo_en_demo.json", "glaive_toolcall_en_demo.json", "reason_tool_use_demo_50.jsonl", "v1_multimodal_demo.jsonl"],
)
def test_llama_factorys_chats_make_batches(data, file):
    path = data / "llamafactory-turns" / "data" / file
    loaded = module(train={"c": {"path": str(path), "images": str(path.parent.parent)}}, batch_size=1, max_length=32768)
    found = batches(loaded, min(20, len(loaded.pipeline.entries["train"]["c"].dataset)))
    trained = "".join(labels for _, _, labels in answers(loaded, found))
    assert not any(batch.skipped for batch in found)
    assert ("<tool_call>" in trained) == ("tool" in file) and "<tool_response>" not in trained
    assert ("<think>" in trained) == ("reason" in file)


def test_a_record_gives_the_ids_of_qwen3s_own_template(tmp_path):
    data = module(
        train={"c": {"path": written(tmp_path, AGENT, tools=TOOLS)}},
        template=TEMPLATES["qwen3.jinja"],
        batch_size=1,
        pad_to=1,
    )
    source = data.pipeline.entries["train"]["c"].producer.encoder.text.template.source
    expected = data.tokenizer.apply_chat_template(AGENT, tools=TOOLS, chat_template=source, return_dict=False)
    assert batches(data, 1)[0].input_ids[0].tolist() == expected


def test_a_template_that_would_drop_a_part_is_refused_at_set_up_and_its_advice_works(tmp_path):
    path = written(tmp_path, AGENT, tools=TOOLS)
    with pytest.raises(ConfigError, match=r"qwen2_5\.jinja cannot show what the data holds: reasoning\. .*chatml"):
        module(train={"c": {"path": path}}, template=TEMPLATES["qwen2_5.jinja"])
    with pytest.raises(
        ConfigError, match="template plain cannot show what the data holds: a list of tools, tool calls"
    ):
        module(train={"c": {"path": path}}, template="plain")
    assert "Too small." in first(path, template="chatml")[1][0]


def test_training_keeps_the_reasoning_that_a_template_drops_from_earlier_rounds(tmp_path):
    thinking = says("assistant", "a", reasoning_content="because")
    path = written(tmp_path, [says("user", "q"), thinking] * 2)
    assert first(path, template=TEMPLATES["qwen3.jinja"])[1] == ["<think>\nbecause\n</think>\n\na<|im_end|>"] * 2


def test_a_reply_may_hold_an_image(tmp_path):
    messages = [says("user", "q"), says("assistant", tool_calls=calls("x")), replies("<image>"), says("assistant", "a")]
    text, labels = first(written(tmp_path, messages, images=["a.png"]))
    assert "<tool_response>\n<image>" in text and labels == [f"{CALL % 'x'}<|im_end|>", "a<|im_end|>"]


@pytest.mark.parametrize("turns", [3, 6])
def test_a_perfect_model_scores_in_full_on_a_call_and_after_reasoning(tmp_path, turns):
    data = module(test={"c": {"path": written(tmp_path, AGENT[:turns], tools=TOOLS)}})
    batch = next(iter(data.test_dataloader()[0]))
    ((_, prompt, _),) = answers(data, [batch])
    expected = {3: f"I look.\n{CALL % 'left'}\n{CALL % 'right'}", 6: "Yes."}[turns]
    assert prompt.endswith("<|im_start|>assistant\n") and batch.targets[0].prompt == "Chipped?"
    assert perfect(data, batch)[0].text == batch.targets[0].answers[0].text == expected


@pytest.mark.parametrize("by_flag", [False, True])
@pytest.mark.parametrize("long_turn", [0, 2])
def test_an_answer_that_is_not_meant_never_stands_in_for_one_that_does_not_fit(tmp_path, by_flag, long_turn):
    messages = [says("user", "<image>one"), says("assistant", "no"), says("user", "two"), says("assistant", "yes")]
    messages[1] |= {"loss": False} if by_flag else {}
    messages[long_turn]["content"] += LONG
    path = written(tmp_path, messages, images=["a.png"])
    entry = {} if by_flag else {"task": {"_target_": "lit_mm.tasks.chat.Chat", "supervise": "last"}}
    if long_turn:
        with pytest.raises(ConfigError, match="more than 64 tokens"):
            first(path, entry, max_length=64, truncate=True)
    else:
        text, labels = first(path, entry, max_length=64, truncate=True)
        assert labels == ["yes<|im_end|>"] and "<image>" in text and "one" not in text
    batch = next(iter(module(test={"c": {"path": path, **entry}}, max_length=64).test_dataloader()[0]))
    assert batch.targets[0].prompt.startswith("two") and batch.targets[0].answers[0].text == "yes"


def test_a_long_reply_goes_with_the_turns_after_it_but_is_not_cut_in_evaluation(tmp_path):
    messages = [says("user", "q"), says("assistant", tool_calls=calls("x")), replies(LONG), says("assistant", "yes")]
    path = written(tmp_path, messages)
    assert first(path, max_length=100, truncate=True)[1] == [f"{CALL % 'x'}<|im_end|>"]
    batch = next(iter(module(test={"c": {"path": path}}, max_length=100).test_dataloader()[0]))
    assert batch.targets[0].answers[0].text == "yes"


def test_a_last_answer_without_loss_is_never_the_truth_and_its_image_is_never_cut(tmp_path):
    messages = [
        says("user", "q"),
        says("assistant", "yes"),
        says("user", "<image>"),
        says("assistant", "no", loss=False),
    ]
    path = written(tmp_path, messages, images=["a.png"])
    text, labels = first(path, max_length=18, truncate=True)
    assert labels == ["yes<|im_end|>"] and "<image>" not in text
    batch = next(iter(module(test={"c": {"path": path}}).test_dataloader()[0]))
    assert batch.targets[0].answers[0].text == "yes"


@pytest.mark.parametrize(
    "answer",
    [
        says("assistant", LONG * 40),
        says("assistant", "yes", reasoning_content=LONG * 40),
        says("assistant", f"<think>{LONG * 40}</think>{LONG * 40}"),
        says("assistant", tool_calls=calls(LONG * 40)),
    ],
    ids=["words", "reasoning", "think tags", "argument"],
)
def test_a_huge_answer_gives_the_ids_that_cutting_it_afterwards_gives(tmp_path, monkeypatch, answer):
    path = written(tmp_path, [says("user", "q"), answer])
    afterwards = first(path, max_length=200, truncate=True)
    monkeypatch.setattr(encoder, "HUGE_TEXT", 1000)
    assert first(path, max_length=200, truncate=True) == afterwards


def test_a_huge_question_is_a_bad_sample_in_evaluation_too(tmp_path):
    path = written(tmp_path, [says("user", LONG * 600), says("assistant", "yes")])
    (batch,) = module(test={"c": {"path": path}}).test_dataloader()[0]
    assert "max_length is 32768" in str(batch.skipped) and not batch.targets


@pytest.mark.slow
def test_a_caption_of_ten_megabytes_takes_little_memory(tmp_path):
    for name, caption in (("small", "a box"), ("huge", "a red box, " * 1_000_000)):
        write_json(tmp_path / f"{name}.jsonl", [{"image": picture(tmp_path / "a.png").name, "caption": caption}])
    script = """
import json, resource, sys
from tests.support import batches, module
peaks = []
for path in sys.argv[1:]:
    batches(module(train={"c": {"path": path, "format": "captions"}}, batch_size=1, truncate=True), 1)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(json.dumps(peaks))
"""
    small, huge = json.loads(
        warm_python("-c", script, tmp_path / "small.jsonl", tmp_path / "huge.jsonl").stdout.splitlines()[-1]
    )
    assert huge - small < 500

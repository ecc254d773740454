"""Records that follow the APIs of Gemini, Anthropic and OpenAI."""

import json

import pytest

from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from tests.sources.examples import encoded
from tests.sources.examples.chats import ZOOM, turn
from tests.support import batches, module, supervised, write_json

MODEL = {"role": "model", "parts": [{"text": "A cat."}]}


@pytest.fixture(params=["jsonl", "parquet"])
def read(request, tmp_path):
    """The sample of one record, of which every field must have been used."""

    def one(record, needs=()):
        path = tmp_path / f"chat.{request.param}"
        path.write_bytes(encoded(path.name, [record]))
        index = open_source(Source(str(path)), needs=needs)[2]
        assert not index.summary.problems and not index.summary.unused_fields
        (sample,) = index
        return sample

    return one


def dialogue(turns):
    return [(message.role, message.text) for message in turns]


@pytest.mark.parametrize(
    ("part", "times"),
    [
        ({"videoMetadata": {"startOffset": "1.5s", "endOffset": "70s"}}, (1.5, 70)),
        ({"video_metadata": {"start_offset": {"seconds": 1, "nanos": 250_000_000}}}, (1.25, None)),
        ({"videoMetadata": {"endOffset": {"seconds": "3"}}}, (None, 3)),
        ({"videoMetadata": {"endOffset": "3s"}, "fileData": {"fileUri": "a.mp4"}}, (None, 3)),
        ({}, (None, None)),
    ],
)
def test_geminis_offsets_choose_a_part_of_the_video(read, part, times):
    parts = [{"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}, **part}, {"text": "What is it?"}]
    (video,) = read({"contents": [{"role": "user", "parts": parts}, MODEL]}).videos
    assert (video.file.name, video.start, video.end, video.fps) == ("a.mp4", *times, None)


def test_a_gemini_turn_without_a_role_is_the_users(read):
    asked = {"parts": [{"text": "What is it?"}]}
    sample = read({"contents": [asked, MODEL, {**asked, "role": ""}, MODEL]})
    assert dialogue(sample.turns) == [("user", "What is it?"), ("assistant", "A cat.")] * 2


def test_encrypted_reasoning_and_an_empty_reply_train_as_the_rest_of_the_chat(tmp_path):
    thoughts = [{"type": "thinking", "thinking": "Closer."}, {"type": "redacted_thinking", "data": "Qk9Y"}]
    messages = [
        turn("user", "Look."),
        turn("assistant", [*thoughts, {"type": "tool_use", "id": "c1", "name": "zoom", "input": {}}]),
        turn("user", [{"type": "tool_result", "tool_use_id": "c1"}]),
        turn("assistant", [thoughts[1], {"type": "text", "text": "Yes."}]),
    ]
    path = write_json(tmp_path / "chat.jsonl", [{"messages": messages}])
    index = open_source(Source(str(path)))[2]
    _, calling, reply, answer = index[0].turns
    assert (calling.reasoning, answer.reasoning, answer.text) == ("Closer.", "", "Yes.")
    assert (reply.role, reply.text, reply.call_id) == ("tool", "", "c1")
    assert list(index.summary.notes.values()) == [2] and not index.summary.unused_fields
    data = module(train={"chat": path}, batch_size=1, on_error="raise")
    learnt = supervised(data.tokenizer, batches(data, 1)[0].labels[0])
    assert "Closer." in learnt[0] and learnt[1].startswith("Yes.")


def test_text_parts_are_joined_as_a_chat_template_joins_them(read):
    pieces = [["Name the anim", "al.", "Be brief."], ["It is a ", "cat", "."]]
    messages = [
        turn(role, [{"type": "text", "text": text} for text in texts])
        for role, texts in zip(("user", "assistant"), pieces, strict=True)
    ]
    assert [message.text for message in read({"messages": messages}).turns] == [
        "Name the animal.Be brief.",
        "It is a cat.",
    ]


@pytest.mark.parametrize("needs", [(), ("rejected",)])
def test_openais_preference_pair(read, needs):
    tool = {"type": "function", "function": ZOOM}
    record = {
        "input": {"messages": [turn("system", "Be brief."), turn("user", "Red?")], "tools": [tool]},
        "preferred_output": [turn("assistant", "Yes.")],
        "non_preferred_output": [turn("assistant", "No.")],
    }
    sample = read(record, needs)
    assert dialogue(sample.turns) == [("system", "Be brief."), ("user", "Red?"), ("assistant", "Yes.")]
    assert dialogue(sample.rejected) == [("assistant", "No.")] and list(map(json.loads, sample.tools)) == [tool]

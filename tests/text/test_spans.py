"""Tools, calls, replies and reasoning, under the built-in templates and every template that TRL ships."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from lit_mm import ModelSpec
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.spec import tiny_tokenizer
from lit_mm.results import Target
from lit_mm.samples import Answer, ToolCall
from lit_mm.text.masking import Text
from lit_mm.text.templates import BUILT_IN, Said
from tests.support import supervised

PUBLISHED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {file.name: str(file) for file in sorted(PUBLISHED.glob("*.jinja"))}
EVERY = [*BUILT_IN, *TEMPLATES]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROL = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}]")
PARAMETERS = {"type": "object", "properties": {"side": {"type": "string", "description": "Which."}}}
TOOLS = [{"type": "function", "function": {"name": "zoom", "description": "LISTED", "parameters": PARAMETERS}}]


def source_of(name):
    return BUILT_IN.get(name) or Path(TEMPLATES[name]).read_text(encoding="utf-8")


def format_of(name):
    """With a tokenizer that has the template's control tokens, and its markup as tokens that are not special."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    tokenizer.add_tokens(sorted(set(CONTROL.findall(source_of(name)))), special_tokens=True)
    tokenizer.add_tokens(MARKUP)
    return ChatFormat(ModelSpec(tokenizer, TEMPLATES.get(name, name)))


def says(role, text="", **more):
    return {"role": role, "content": text, **more}


def calls(*sides):
    return [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": "zoom", "arguments": {"side": side}}}
        for n, side in enumerate(sides)
    ]


def replies(text, number=0):
    return says("tool", text, tool_call_id=f"abcdefgh{number}", name="zoom")


def encode(chat_format, messages, tools=(), **options):
    turns = [
        Said(
            m["role"],
            [Text(m["content"])],
            m.get("loss", True),
            m.get("reasoning_content", ""),
            [ToolCall("zoom", json.dumps(c["function"]["arguments"]), c["id"]) for c in m.get("tool_calls", [])],
            m.get("tool_call_id", ""),
            m.get("name", ""),
        )
        for m in messages
    ]
    return chat_format.encoder()(turns, tools=[json.dumps(tool) for tool in tools], **options)


def labels(chat_format, tokens):
    return supervised(chat_format.tokenizer, tokens.ids * tokens.supervised - 100 * ~tokens.supervised)


def own_texts(chat_format, name, messages, tools):
    """What transformers renders of the record, in each spelling of it that templates differ on."""
    for typed in (False, True):
        for key in ("reasoning_content", "thinking"):
            for as_text in (False, True):
                record = json.loads(json.dumps(messages).replace("reasoning_content", key))
                for message in record:
                    if typed and message["content"] and message["role"] != "tool":
                        message["content"] = [{"type": "text", "text": message["content"]}]
                    for call in message.get("tool_calls", []) if as_text else []:
                        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
                try:
                    yield chat_format.tokenizer.apply_chat_template(
                        record, tools=tools or None, chat_template=source_of(name), tokenize=False
                    )
                except Exception:
                    continue


# Words that start with OWN are the assistant's. All other words in capitals must carry no loss.
ASKED = says("user", "ASKED")
CHATS = {
    "plain": ([ASKED, says("assistant", "OWN1"), says("user", "AGAIN"), says("assistant", "OWN2")], []),
    "tools": (
        [ASKED, says("assistant", tool_calls=calls("OWN1")), replies("REPLIED"), says("assistant", "OWN2")],
        TOOLS,
    ),
    "two calls in turn, ending in one": (
        [
            *(says("system", "TOLD"), ASKED, says("assistant", "OWN0", tool_calls=calls("OWN1")), replies("REPLIED")),
            says("assistant", tool_calls=calls("OWN2")),
        ],
        TOOLS,
    ),
    "parallel calls": (
        [
            *(ASKED, says("assistant", tool_calls=calls("OWN1", "OWN2")), replies("REPLIED"), replies("AGAIN", 1)),
            says("assistant", "OWN3"),
        ],
        [],
    ),
    "reasoning": ([ASKED, says("assistant", "OWN2", reasoning_content="OWN1")], []),
    "think tags": (
        [
            *(ASKED, says("assistant", "<think>\nOWN1\n</think>\n\nOWN2"), says("user", "AGAIN")),
            says("assistant", "<think>OWN3</think>OWN4"),
        ],
        [],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_a_template_gives_its_own_text_with_the_right_labels_or_is_refused_by_name(name):
    chat_format = format_of(name)
    for kind, (messages, tools) in CHATS.items():
        try:
            tokens = encode(chat_format, messages, tools)
        except ConfigError as error:
            assert f"{name}" in str(error) and "cannot show" in str(error), kind
            assert kind not in ("plain", "think tags") and (name == "plain" or name not in BUILT_IN)
            continue
        text, trained = chat_format.tokenizer.decode(tokens.ids), labels(chat_format, tokens)
        forms = [text, text.replace("</s>", "")] if text.count("</s>") == 1 else [text]
        written, prompted = chat_format.encoder().template.openings
        forms += [written.join(form.rsplit(prompted, 1)) for form in forms if written != prompted]
        assert any(own in forms for own in own_texts(chat_format, name, messages, tools)), (kind, text)
        if kind == "plain":  # Only an empty thought's end or a channel's name may follow the generation prompt.
            ours, theirs = prompt_of(chat_format, messages), generation_prompt(chat_format, name, messages[:-1])
            assert ours.replace("</s>", "").startswith(theirs.replace("</s>", "").rstrip().removesuffix("<think>"))
        expected = re.findall(r"OWN\d", json.dumps(messages))
        assert re.findall(r"OWN\d", "".join(trained)) == re.findall(r"OWN\d", text), kind
        assert tokens.left_out == (not all(word in text for word in expected)), kind
        assert all(word in text for word in re.findall("ASKED|AGAIN|REPLIED|TOLD|LISTED", str([messages, tools])))
        assert not re.search("ASKED|AGAIN|REPLIED|TOLD|LISTED", "".join(trained)), kind
        assert not any(re.match(r"[^\w/]*(?i:assistant|model)\b", run) for run in trained), (kind, trained)
        assert tokens.ids[tokens.supervised][-1] in chat_format.stop_ids() or name.startswith("llava_next"), kind
        assert expected[-1] not in chat_format.tokenizer.decode(tokens.ids[: tokens.answer_start]), kind


CALL = '<tool_call>\n{"name": "zoom", "arguments": {"side": "%s"}}\n</tool_call>'
AGENT = [
    *(says("system", "Be brief."), says("user", "Chipped?")),
    says("assistant", "I look.", reasoning_content="Too small.", tool_calls=calls("left", "right")),
    *(replies("smooth"), replies("rough", 1), says("assistant", "Yes.", reasoning_content="One is rough.")),
]


@pytest.mark.parametrize("name", ["qwen3.jinja", "chatml"])
def test_the_ids_are_the_templates_and_the_labels_are_reasoning_calls_and_words(name):
    chat_format = format_of(name)
    tokens, tokenizer = encode(chat_format, AGENT, TOOLS), chat_format.tokenizer
    options = {"tools": TOOLS, "chat_template": source_of(name), "return_dict": False}
    assert tokens.ids.tolist() == tokenizer.apply_chat_template(AGENT, **options)
    assert labels(chat_format, tokens) == [
        f"<think>\nToo small.\n</think>\n\nI look.\n{CALL % 'left'}\n{CALL % 'right'}<|im_end|>",
        "<think>\nOne is rough.\n</think>\n\nYes.<|im_end|>",
    ]
    prompt = tokenizer.apply_chat_template(AGENT[:-1], add_generation_prompt=True, **options)
    assert tokens.ids[: tokens.answer_start].tolist() == prompt


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen3.jinja", "think tags", ["OWN2<|im_end|>", "<think>\nOWN3\n</think>\n\nOWN4<|im_end|>"]),
        ("glm4moe.jinja", "plain", ["OWN1<|user|>", "OWN2</s>"]),
        ("gptoss.jinja", "plain", ["OWN1<|end|>", "OWN2<|return|>"]),
        (
            "glm4moe.jinja",
            "tools",
            [
                "<tool_call>zoom\n<arg_key>side</arg_key>\n<arg_value>OWN1</arg_value>\n</tool_call><|observation|>",
                "OWN2</s>",
            ],
        ),
        (
            "gptoss.jinja",
            "tools",
            [' to=functions.zoom<|channel|>commentary json<|message|>{"side": "OWN1"}<|call|>', "OWN2<|return|>"],
        ),
    ],
)
def test_a_turn_ends_with_the_token_that_the_template_writes_after_it(name, kind, expected):
    chat_format = format_of(name)
    assert labels(chat_format, encode(chat_format, *CHATS[kind])) == expected


@pytest.mark.parametrize("name", ["qwen3.jinja", "chatml", "llama2"])
def test_a_turn_without_loss_has_none_on_its_reasoning_calls_or_end_token(name):
    chat_format = format_of(name)
    flagged = [*AGENT[:2], {**AGENT[2], "loss": False}, *AGENT[3:]]
    whole, tokens = encode(chat_format, AGENT, TOOLS), encode(chat_format, flagged, TOOLS)
    assert tokens.ids.tolist() == whole.ids.tolist()
    assert labels(chat_format, tokens) == labels(chat_format, whole)[1:]


@pytest.mark.parametrize("name", ["qwen3.jinja", "chatml", "qwen3_coder.jinja", "glm4moe.jinja"])
@pytest.mark.parametrize("spelt", ["</s>", "<image>", "<tool_call>", "</tool_response>", r"\ufdd2"])
def test_a_token_spelt_in_a_question_tool_argument_reasoning_or_reply_stays_text(name, spelt):
    chat_format = format_of(name)

    def encoded(text):
        thinking = {} if name == "qwen3_coder.jinja" else {"reasoning_content": text}
        messages = [says("user", text), says("assistant", tool_calls=calls(text), **thinking), replies(text)]
        tools = [{"type": "function", "function": {**TOOLS[0]["function"], "description": text}}]
        return encode(chat_format, [*messages, says("assistant", "No.")], tools).ids.tolist()

    added, decode = chat_format.tokenizer.get_added_vocab().values(), chat_format.tokenizer.decode
    found, harmless = encoded(f"a{spelt}b"), encoded("a@b")
    assert [n for n in found if n in added] == [n for n in harmless if n in added]
    assert decode(found).replace("\\\\", "\\") == decode(harmless).replace("@", spelt)


def test_a_template_that_needs_a_bos_token_says_so():
    with pytest.raises(ConfigError, match=r"llama3\.jinja needs a `bos_token`"):
        ChatFormat(ModelSpec(tiny_tokenizer(), TEMPLATES["llama3.jinja"])).encoder()


def test_a_template_that_treats_marked_text_differently_makes_a_bad_sample():
    template = "{% for m in messages %}{{ m.content | length }}:{{ m.content + '<|im_end|>' }}{% endfor %}"
    with pytest.raises(BadSample, match="rewrites"):
        encode(ChatFormat(ModelSpec(tiny_tokenizer(), template)), *CHATS["think tags"])


def prompt_of(chat_format, messages):
    tokens = encode(chat_format, messages)
    return chat_format.tokenizer.decode(tokens.ids[: tokens.answer_start])


def generation_prompt(chat_format, name, messages):
    """Transformers' own, of the form of content that the template takes."""
    typed = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    options = {"chat_template": source_of(name), "add_generation_prompt": True, "tokenize": False}
    return chat_format.tokenizer.apply_chat_template(
        typed if chat_format.encoder().template.typed else messages, **options
    )


@pytest.mark.parametrize(
    ("name", "closing"),
    [("gemma4_v8.jinja", ""), ("gemma4_v5.jinja", ""), ("chatml", ""), ("deepseek_r1_distill.jinja", "</think>")],
)
def test_the_last_answer_follows_the_templates_own_generation_prompt(name, closing):
    chat_format, (messages, _) = format_of(name), CHATS["plain"]
    for chat in (messages[:2], messages):
        assert prompt_of(chat_format, chat) == generation_prompt(chat_format, name, chat[:-1]) + closing
    end = chat_format.encoder().end_text
    assert labels(chat_format, encode(chat_format, messages)) == [f"OWN1{end}", f"OWN2{end}"]


def test_a_generation_prompt_in_other_words_than_a_past_turns_header_is_followed():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    chat_format = ChatFormat(ModelSpec(tiny_tokenizer(), template + "{{ 'Your turn:' if add_generation_prompt }}"))
    assert prompt_of(chat_format, CHATS["plain"][0]).endswith(
        "assistant: OWN1<|im_end|>user: AGAIN<|im_end|>Your turn:"
    )


def test_reasoning_takes_the_place_of_gemma_4s_empty_thought_and_is_not_scored():
    chat_format = format_of("gemma4_v10.jinja")
    tokens = encode(chat_format, CHATS["reasoning"][0])
    assert labels(chat_format, tokens) == ["<|channel>thought\nOWN1\n<channel|>OWN2<turn|>"]
    assert chat_format.tokenizer.decode(tokens.ids).count("<|channel>") == 1
    said = chat_format.read(tokens.ids[tokens.answer_start :].tolist(), Target("", answers=(Answer("OWN2"),)))
    assert said.text == "OWN2"
    assert format_of("gemma4_v8.jinja").encoder().template.reasoning_end == "<channel|>"


THOUGHTFUL = [
    *(ASKED, says("assistant", reasoning_content="OWN0", tool_calls=calls("OWN1")), replies("REPLIED")),
    *(says("assistant", "OWN3", reasoning_content="OWN2"), says("user", "AGAIN")),
    *(says("assistant", "OWN5", reasoning_content="OWN4"), says("user", "AGAIN")),
    says("assistant", "OWN7", reasoning_content="OWN6"),
]


def test_training_keeps_earlier_reasoning_as_trls_training_template_does():
    chat_format = format_of("qwen3.jinja")
    tokens = encode(chat_format, THOUGHTFUL, all_reasoning=True)
    theirs = chat_format.tokenizer.apply_chat_template(
        THOUGHTFUL, chat_template=source_of("qwen3_training.jinja"), return_dict=False
    )
    assert tokens.ids.tolist() == theirs and not tokens.left_out
    assert re.findall(r"OWN(\d)", "".join(labels(chat_format, tokens))) == list("01234567")


@pytest.mark.parametrize("name", ["gemma4_v10.jinja", "qwen3_5_think.jinja", "glm4moe.jinja"])
def test_training_keeps_the_reasoning_of_each_answer_that_has_a_loss(name):
    chat_format = format_of(name)
    flagged = [*THOUGHTFUL[:5], {**THOUGHTFUL[5], "loss": False}, *THOUGHTFUL[6:]]
    tokens = encode(chat_format, flagged, all_reasoning=True)
    trained = "".join(labels(chat_format, tokens))
    assert re.findall(r"OWN(\d)", trained) == list("012367") and not re.search("ASKED|AGAIN|REPLIED", trained)
    assert "OWN4" not in chat_format.tokenizer.decode(tokens.ids)

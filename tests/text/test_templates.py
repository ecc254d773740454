"""A plain chat goes straight to the compiled template. Its text must be what transformers makes of it."""

import copy
import random

import pytest

from lit_mm.errors import BadSample
from lit_mm.families.tiny import tiny_tokenizer
from lit_mm.text.templates import BUILT_IN, ChatTemplate, Said

WORDS = ["a", "Yes.", " ", "\n", "12", "é", "/no_think", "<think>", "</think>", "{{ x }}", "<tool_response>", "'", "&"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    return tokenizer


def random_chat(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 3)
    turns = [Said(role, ["".join(rng.choices(WORDS, k=rng.randrange(5)))]) for role in roles]
    for turn in turns:
        if turn.role == "user" and rng.random() < 0.5:
            turn.content.insert(rng.randrange(2), None)
    return turns


def outcome(template, turns, prompting):
    try:
        return template.render(turns, prompting=prompting)
    except BadSample as error:
        return str(error)


def check_direct_rendering(template, count):
    """`test_spans` calls it for each published template, while that is compiled."""
    rng, asking = random.Random(template.source), copy.copy(template)
    asking._renders_directly = False
    assert template._renders_directly
    for _ in range(count):
        chat = random_chat(rng), rng.random() < 0.3
        assert outcome(template, *chat) == outcome(asking, *chat)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_plain_chat_has_the_text_that_transformers_renders(tokenizer, name):
    check_direct_rendering(ChatTemplate(BUILT_IN[name], tokenizer, "<image>"), 30)


def test_a_tokenizer_with_its_own_way_to_apply_a_template_is_asked():
    tokenizer = tiny_tokenizer()

    class Polite(type(tokenizer)):
        def apply_chat_template(self, *messages, **options):
            return super().apply_chat_template(*messages, **options).replace("Tell", "Please tell")

    tokenizer.__class__ = Polite
    template = ChatTemplate(BUILT_IN["chatml"], tokenizer, "<image>")
    assert "Please tell me." in template.render([Said("user", ["Tell me."]), Said("assistant", ["No."])])


def test_templates_work_when_transformers_has_renamed_its_compiler(tokenizer, monkeypatch):
    def missing(source):
        raise ImportError(source)

    monkeypatch.setattr("lit_mm.text.templates._compiled", missing)
    template = ChatTemplate(BUILT_IN["plain"], tokenizer, "<image>")
    assert template.render([Said("user", ["Why?"]), Said("assistant", ["So."])]) == "Why?\nSo.</s>"

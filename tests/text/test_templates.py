"""A plain chat skips the step of a built-in template that writes tools. Its text must be that of the whole template."""

import random

import pytest

from lit_mm.families.spec import tiny_tokenizer
from lit_mm.text.templates import BUILT_IN, ChatTemplate, Said

WORDS = ["a", "Yes.", " ", "\n", "12", "é", "/no_think", "<think>", "</think>", "{{ x }}", "<tool_response>", "'", "&"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    return tokenizer


def random_chat(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 3)
    return [{"role": role, "content": "".join(rng.choices(WORDS, k=rng.randrange(5)))} for role in roles]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_plain_chat_has_the_text_that_transformers_renders(tokenizer, name):
    template, rng = ChatTemplate(BUILT_IN[name], tokenizer, "<image>"), random.Random(name)
    for _ in range(30):
        chat, prompting = random_chat(rng), rng.random() < 0.3
        options = {"chat_template": BUILT_IN[name], "add_generation_prompt": prompting, "tokenize": False}
        turns = [Said(message["role"], [message["content"]]) for message in chat]
        assert template.render(turns, prompting=prompting) == tokenizer.apply_chat_template(chat, **options)


def test_a_tokenizer_with_its_own_way_to_apply_a_template_is_asked():
    tokenizer = tiny_tokenizer()

    class Polite(type(tokenizer)):
        def apply_chat_template(self, *messages, **options):
            return super().apply_chat_template(*messages, **options).replace("Tell", "Please tell")

    tokenizer.__class__ = Polite
    template = ChatTemplate(BUILT_IN["chatml"], tokenizer, "<image>")
    assert "Please tell me." in template.render([Said("user", ["Tell me."]), Said("assistant", ["No."])])

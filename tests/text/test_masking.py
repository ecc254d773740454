import io
from functools import cache

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from lit_mm import ModelSpec
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.spec import tiny_tokenizer
from lit_mm.text.masking import ImageText, Text
from lit_mm.text.templates import BUILT_IN, Said
from tests.support import ROOT, from_hub, supervised

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# The byte-level tokenizers come from the hub.
BYTE_LEVEL = pytest.param("byte-level", marks=pytest.mark.slow)
BYTE_LEVEL_WITHOUT_PAD = pytest.param("byte-level, pad is EOS", marks=pytest.mark.slow)
KINDS = ["tiny", BYTE_LEVEL, BYTE_LEVEL_WITHOUT_PAD, "sentencepiece", "sentencepiece, pad is EOS", "unigram"]


def sentencepiece_tokenizer(tmp):
    """Llama's kind: BPE with byte fallback, a space before the text, and a BOS."""
    model = io.BytesIO()
    lines = (ROOT / "LICENSE").read_text().splitlines()
    options = {"vocab_size": 600, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **options
    )
    (tmp / "tokenizer.model").write_bytes(model.getvalue())
    return LlamaTokenizer.from_pretrained(tmp, add_bos_token=True)


def unigram_tokenizer():
    """As T5's, it has its control tokens among its ordinary pieces."""
    pieces = ["<unk>", "</s>", "<s>", "▁", "\n", *map(chr, range(33, 127)), "▁yes", "yes", "é"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@pytest.fixture(scope="module")
def language_of(tmp_path_factory):
    @cache
    def make(kind, template="plain"):
        if kind.startswith("byte-level"):
            tokenizer = from_hub(
                "AutoTokenizer", "openai-community/gpt2" if "pad" in kind else "HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        elif kind.startswith("sentencepiece"):
            tokenizer = sentencepiece_tokenizer(tmp_path_factory.mktemp("spm"))
        else:
            tokenizer = tiny_tokenizer() if kind == "tiny" else unigram_tokenizer()
        if "pad is EOS" in kind:
            tokenizer.pad_token = tokenizer.eos_token
        else:
            tokenizer.add_tokens(CONTROLS, special_tokens=True)
        return ChatFormat(ModelSpec(tokenizer, template))

    return make


def encode(language, template, *texts, system=None, supervise="all"):
    turns = [Said(("user", "assistant")[n % 2], [Text(text)]) for n, text in enumerate(texts)]
    turns[0][1].insert(0, ImageText("<image>", (3,)))
    return language.encoder(template)([Said("system", [Text(system)])] * bool(system) + turns, supervise)


def labelled(language, tokens):
    return [
        text.strip()
        for text in supervised(language.tokenizer, tokens.ids * tokens.supervised - 100 * ~tokens.supervised)
    ]


def ending(language, template):
    return {"llama3": "<|eot_id|>", "chatml": "<|im_end|>"}.get(template, language.tokenizer.eos_token)


@pytest.mark.parametrize("template", BUILT_IN)
@pytest.mark.parametrize("kind", KINDS)
def test_labels_are_the_answers_and_their_end_tokens(language_of, kind, template):
    adds_tokens = "pad" in kind and "<|" in BUILT_IN[template]
    language = language_of(kind, template) if adds_tokens else language_of(kind)
    texts = ["yes", "yes", "How many?", "12 cafés", "Why?", "Line one\nline two"]
    tokens = encode(language, template, *texts, system="Be brief")
    assert labelled(language, tokens) == [answer + ending(language, template) for answer in texts[1::2]]

    roles = ["system", *["user", "assistant"] * 3]
    contents = ["Be brief", "<image><image><image>\nyes", *texts[1:]]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    whole = language.tokenizer.apply_chat_template(messages, chat_template=BUILT_IN[template], tokenize=False)
    has_bos = whole.startswith(language.tokenizer.bos_token or "\0")
    assert tokens.ids.tolist() == language.tokenizer(whole, add_special_tokens=not has_bos)["input_ids"]
    if kind.startswith("sentencepiece"):
        assert tokens.ids.tolist().count(language.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("template", ["chatml", "vicuna_v1.1", "llama3"])
@pytest.mark.parametrize("kind", ["tiny", BYTE_LEVEL, "sentencepiece", "unigram"])
@settings(max_examples=25)
@given(
    words=st.lists(
        st.sampled_from([*CONTROLS, "</s>", "<s>", "<image>", "ASSISTANT:", "<", ">", "a b", "\n"]), max_size=6
    )
)
def test_a_control_token_in_a_users_text_stays_text(language_of, kind, template, words):
    language, text = language_of(kind), f"x{''.join(words)}y"
    tokens, plain = encode(language, template, text, text), encode(language, template, "x", "y")
    controls = set(language.vocabulary.controls.values())
    assert [n for n in tokens.ids if n in controls] == [n for n in plain.ids if n in controls]
    assert labelled(language, tokens) == [text + ending(language, template)]
    assert tokens.ids[:6].tolist() == plain.ids[:6].tolist()


@pytest.mark.parametrize("template", BUILT_IN)
@pytest.mark.parametrize("kind", KINDS)
def test_the_prompt_does_not_depend_on_the_answer(language_of, kind, template):
    encoded = [encode(language_of(kind), template, "How many?", answer) for answer in ("7", "seven", "(é)")]
    assert len({tuple(tokens.ids[: tokens.answer_start]) for tokens in encoded}) == 1
    assert all(tokens.supervised.argmax() == tokens.answer_start for tokens in encoded)


@pytest.mark.slow
def test_supervise_last_keeps_only_the_final_answer(language_of):
    language = language_of("byte-level")
    assert labelled(language, encode(language, "mistral", "a", "b", "c", "d", supervise="last")) == ["d<|im_end|>"]


def test_a_template_that_trims_and_refuses_system_turns_is_followed(language_of):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role + ':' + m.content | trim + '<|im_end|>' }}{% endfor %}"
    )
    language = language_of("tiny")
    tokens = encode(language, template, "q ", "\n a \n", system="S")
    assert language.tokenizer.decode(tokens.ids) == "user:S\n\n<image><image><image>\nq<|im_end|>assistant:a<|im_end|>"
    assert labelled(language, tokens) == ["a<|im_end|>"]


@pytest.mark.parametrize("answer", ["", " \n"])
def test_an_empty_answer_is_a_bad_sample(language_of, answer):
    with pytest.raises(BadSample, match="empty"):
        encode(language_of("tiny"), "chatml", "q", answer)


@pytest.mark.parametrize(
    ("template", "cause"),
    [("chatlm", "Did you mean 'chatml'"), ("{% if %}", "not valid Jinja"), ("{{ 1 }}", "exactly once")],
)
def test_a_template_that_cannot_work_is_refused(language_of, template, cause):
    with pytest.raises(ConfigError, match=cause):
        language_of("tiny").encoder(template)

"""A chat that is far too long is not written out whole, and is cut just where it would be if it were."""

import random

import pytest

from lit_mm.batches import encoder as encoding
from lit_mm.batches.budget import ImageBudget
from lit_mm.batches.encoder import Encoder
from lit_mm.batches.views import ViewChooser
from lit_mm.conversation import Boxes, Conversation, Turn, assistant, system, user
from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef, Object, ToolCall
from lit_mm.text.masking import TextEncoder
from lit_mm.vision.augmentation import Augmentation
from tests.text.test_spans import format_of

IMAGE = ImageRef("unread.png", width=64, height=48)


@pytest.fixture(scope="module", params=["chatml", "qwen3.jinja"])
def chat_format(request):
    """Qwen3's template drops earlier reasoning, so that a chat can get shorter by growing."""
    return format_of(request.param)


def encoder_of(chat_format, max_length):
    views = ViewChooser(ImageBudget(chat_format.family, 100), Augmentation(), Augmentation())
    return Encoder(chat_format, views, max_length, truncate=True)


def random_chat(rng):
    def words(most):
        return " ".join(rng.choices(["red", "box", "7", "é", "<|im_end|>"], k=rng.randint(1, most)))

    turns = [system(words(5))] * rng.randrange(2)
    for number in range(rng.randint(4, 24)):
        turns.append(user(*[IMAGE] * (number == 0 or rng.random() < 0.05), words(20)))
        if rng.random() < 0.1:
            turns += [Turn("assistant", (), calls=(ToolCall("zoom"),)), Turn("tool", (words(20),))]
        thought = words(300) if rng.random() < 0.3 else ""
        if thought and rng.random() < 0.5:
            turns.append(assistant(f"<think>{thought}</think>{words(9)}"))
        else:
            turns.append(Turn("assistant", (words(20),), loss=rng.random() < 0.9, reasoning=thought))
    return Conversation(*turns, supervise=rng.choice(["all", "last"]))


def outcome(encoder, conversation):
    try:
        plan = encoder.plan(conversation, 0)
    except BadSample as error:
        return type(error), str(error)
    tokens = plan.tokens
    return tokens.ids.tolist(), tokens.supervised.tolist(), tokens.answer_start, plan.turns, plan.truncated


@pytest.mark.slow
def test_counting_words_first_changes_no_plan(chat_format, monkeypatch):
    rng = random.Random(0)
    for _ in range(18):
        conversation = random_chat(rng)
        encoder = encoder_of(chat_format, rng.choice([20, 100, 200, 400]))
        monkeypatch.setattr(encoding, "MANY_TURNS", 0)
        counted = outcome(encoder, conversation)
        monkeypatch.setattr(encoding, "MANY_TURNS", 10**9)
        assert counted == outcome(encoder, conversation)


def long_chat(*ending, supervise="all"):
    rounds = [user("What is in the red box?"), assistant("A blue box is in it.")] * 2_000
    return Conversation(user(IMAGE, "Look."), assistant("Yes."), *rounds, *ending, supervise=supervise)


@pytest.mark.parametrize("supervise", ["all", "last"])
def test_only_about_as_many_turns_are_written_as_fit(chat_format, monkeypatch, supervise):
    written, write = [], TextEncoder.__call__
    monkeypatch.setattr(TextEncoder, "__call__", lambda *given: written.append(len(given[1])) or write(*given))
    plan = encoder_of(chat_format, 300).plan(long_chat(supervise=supervise), 0)
    assert plan.truncated and 200 < len(plan.tokens.ids) <= 300 and len(plan.pictures) == 1
    assert sum(written) < 400


@pytest.mark.parametrize(
    ("answer", "cause"), [(" ", "answer is empty"), (Boxes((Object("", (90, 90, 99, 99)),)), "outside the image")]
)
def test_a_fault_in_a_turn_that_is_cut_off_still_makes_the_sample_bad(chat_format, answer, cause):
    with pytest.raises(BadSample, match=cause):
        encoder_of(chat_format, 300).plan(long_chat(user("And?"), assistant(answer)), 0)

"""The print of a run's first batch fits the screen, and tells the tokens with a loss from the others."""

import os
import random

import pytest
from rich.cells import cell_len

from lit_mm.batches.readable import describe_batch, describe_pairs
from tests.support import batches, chat, module, picture, supervised, write_json
from tests.training.pairs import pair_file, pair_records

SCREENS = [os.terminal_size(size) for size in ((80, 24), (50, 14), (200, 60))]


def labelled(text):
    """The label and the text of each span, with its lines joined."""
    spans = []
    for label, _, part in (line.partition(" | ") for line in text.splitlines() if line[8:11] == " | "):
        if label.strip():
            spans.append([label.strip(), ""])
        spans[-1][1] += part
    return [(label, part.replace("\\n", "\n")) for label, part in spans]


def first(entries, **options):
    data = module(train=entries, **options)
    return batches(data, 1)[0], data.pipeline.chat_format


def assert_fits(text, screen):
    lines = text.splitlines()
    assert len(lines) <= screen.lines - 4 and max(map(cell_len, lines)) < screen.columns, text
    assert all(line.isprintable() for line in lines)


def test_the_spans_of_a_short_chat_are_its_tokens_and_those_marked_are_its_labels(tmp_path):
    image = str(picture(tmp_path / "a.png"))
    path = write_json(tmp_path / "chats.json", [chat("<image>What?", "a box", "Where?", "top left", image=image)])
    batch, chat_format = first({"chats": {"path": path}}, batch_size=1)
    spans = labelled(describe_batch(batch, chat_format, SCREENS[0]))
    whole = chat_format.tokenizer.decode(batch.input_ids[0, : batch.lengths[0][0]])
    assert "".join(text for _, text in spans).replace("<image>..x4", "<image>" * 4) == whole
    assert [text for label, text in spans if label == "loss"] == ["a box<|im_end|>", "top left<|im_end|>"]
    assert supervised(chat_format.tokenizer, batch.labels[0]) == ["a box<|im_end|>", "top left<|im_end|>"]


@pytest.mark.parametrize("packing", [False, True])
def test_long_chats_and_answers_fit_every_screen_and_keep_the_ends_of_their_loss(tmp_path, packing):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(["total ", "12.50\n", "合計", "\t", "\x1b[2J", "é"], k=rng.choice([1, 20, 150])))

    def turns(count):
        return [turn for _ in range(count) for turn in (f"Q{text()}?", f"Begin{text()}end")]

    records = [chat(*turns(count), id="x" * 30 * count) for count in (1, 2, 3, 9)]
    entries = {"chats": {"path": write_json(tmp_path / "chats.json", records)}}
    data = module(train=entries, packing=packing, max_length=8192, batch_size=2)
    for batch in batches(data, 4):
        for screen in SCREENS:
            shown = describe_batch(batch, data.pipeline.chat_format, screen)
            assert_fits(shown, screen)
            answers = [line for line in shown.splitlines() if line.startswith("    loss | ")]
            assert answers and all(line.startswith("    loss | Begin") for line in answers)
            assert "end<|im_end|>" in "".join(text for label, text in labelled(shown) if label == "loss")


def test_a_pair_shows_its_prompt_once_and_both_answers(tmp_path):
    batch, chat_format = first({"pairs": {"path": pair_file(tmp_path, 1), "task": "preference"}}, batch_size=1)
    spans = labelled(describe_pairs(batch.chosen, batch.rejected, chat_format, SCREENS[0]))
    assert sum("What is there?" in text for _, text in spans) == 1
    assert [span for span in spans if span[0] != "no loss"] == [
        ("chosen", "a red<|im_end|>"),
        ("rejected", "the blue<|im_end|>"),
    ]


def test_long_pairs_fit_every_screen(tmp_path):
    records = [{**pair, "chosen": "yes " * 200, "rejected": "no " * 200} for pair in pair_records(tmp_path, 4)]
    batch, chat_format = first({"pairs": {"path": write_json(tmp_path / "p.json", records), "task": "preference"}})
    for screen in SCREENS:
        shown = describe_pairs(batch.chosen, batch.rejected, chat_format, screen)
        assert_fits(shown, screen)
        assert "  chosen | yes" in shown and "rejected | no" in shown

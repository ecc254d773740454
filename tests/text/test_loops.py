"""Answers that repeat their boxes: how they end, what is read of them, and what the run says."""

import numpy as np
import pytest
import torch

from lit_mm import Pipeline
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.recipes import Tiny
from lit_mm.results import Target
from lit_mm.text.codecs import CODECS, Group
from lit_mm.text.loops import is_looping
from lit_mm.training.evaluation.evaluator import Evaluation
from tests.support import captions, coco, command

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
FRAME = Target("a", to_original=((1, 0, 0), (0, 1, 0), (0, 0, 1)), input_size=(500, 500))


def ids_of(chat_format, boxes):
    text = "".join(piece.text for piece in chat_format.codec.write([Group("red blood cell", boxes)], (500, 500)))
    return chat_format.tokenizer.encode(text, add_special_tokens=False)


def first_loop(ids):
    return next((end for end in range(len(ids)) if is_looping(torch.tensor([ids[:end]]))), None)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("period", [1, 3])
def test_a_loop_is_found_and_its_boxes_count_once_while_a_grid_of_like_boxes_is_none(codec, period):
    chat_format = ChatFormat(family_of("tiny"), codec=codec)
    start = int(np.random.default_rng(period).integers(100))
    grid = [(x, start, x + 20, start + 20) for x in range(100, 460, 30)]
    assert first_loop(ids_of(chat_format, grid + grid[-1:])) is None
    assert len(chat_format.read(ids_of(chat_format, grid + grid[:2]), FRAME).objects) == len(grid)

    ids = ids_of(chat_format, grid[:5] + grid[5 : 5 + period] * 20)
    said = chat_format.read(ids[: first_loop(ids)], FRAME)
    assert said.looped and said.parsed and first_loop(ids) < len(ids) * 0.75
    assert np.allclose([item.box for item in said.objects], grid[: 5 + period], atol=1)


def looping_model(tokenizer):
    """Its first row gives one box for ever, and its second one counts on."""
    model, steps = Tiny().build().eval(), iter(range(1000))
    boxes = ["0.1,0.2,0.3,0.4;" * 30, "".join(f"0.{n},0.2,0.9,0.9;" for n in range(10, 40))]
    script = torch.tensor([tokenizer.encode(f"cat [{text}", add_special_tokens=False)[:300] for text in boxes])

    def say(module, inputs, output):
        output.logits = torch.nn.functional.one_hot(script[:, next(steps), None], len(tokenizer)).float()

    model.register_forward_hook(say)
    return model


def test_only_a_looping_row_of_boxes_is_ended(tmp_path):
    entries = {"boxes": coco(tmp_path, {n: [("cat", [0, 0, 20, 20])] for n in range(2)}), "text": captions(tmp_path, 2)}
    entries = {name: entry | {"max_new_tokens": 130} for name, entry in entries.items()}
    pipeline = Pipeline(test=entries, processor="tiny", max_tiles=1, num_workers=0)
    evaluation, outcomes = Evaluation(pipeline, "test"), {}
    for name, (batch,) in pipeline.eval_loaders("test").items():
        outcomes[name] = evaluation.predictions(looping_model(pipeline.tokenizer), name, batch)
    looping, counting = outcomes["boxes"]
    assert looping.looped and looping.finished and len(looping.objects) == len(looping.confidences) == 1
    assert not counting.looped and not counting.finished and len(counting.objects) >= 7
    assert not any(said.finished for said in outcomes["text"])


@pytest.mark.parametrize(
    ("count", "words", "reason"),
    [(12, [], "crowded, with about 12 objects"), (2, ["data.holdout=1"], "often not boxes"), (2, [], None)],
)
def test_the_summary_names_the_detector_for_crowds_and_for_answers_that_are_no_boxes(tmp_path, count, words, reason):
    images = {key: [("cat", [4 * n, 0, 4 * n + 4, 20]) for n in range(count)] for key in range(3)}
    quick = "data.num_workers=0", "data.batch_size=1", "trainer.max_steps=1", "data.max_new_tokens=2"
    printed = command("train", coco(tmp_path, images)["path"], *words, *quick, f"run_dir={tmp_path / 'run'}")
    advice = [line for line in printed.splitlines() if "model=detector" in line]
    assert [reason in line for line in advice] == ([True] if reason else [])

import io
import os
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning import Callback
from PIL import Image

from lit_mm.errors import LitMMWarning
from lit_mm.results import Prediction, Target
from lit_mm.samples import ImageRef, Object, Sample
from lit_mm.sources.headers import sized
from lit_mm.training.callbacks.predictions import MARGIN, PREDICTED, SIDE, TRUE, picture_of, side_by_side
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.evaluation.prediction_files import write_predictions
from tests.support import captions, chat, jsonl, picture, train, write_json

MARKUP = "# <b>猫</b>\n\n*x*"


class SpoilInStep5(Callback):
    """So that the best validation, after step 4, is neither the first nor the last."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 4:
            module.model.get_output_embeddings().weight.data.normal_(generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Both val entries come from `holdout`. `c` shares its name with a test entry, and `talk` has no metric."""
    folder = tmp_path_factory.mktemp("run")
    talk = write_json(folder / "talk.json", [chat(f"Say {n}", MARKUP, id=n) for n in range(16)])
    entries = {
        "train.c": {**captions(folder, 12), "holdout": 5},
        "train.talk": {"path": talk, "holdout": 10},
        "test.c": {**captions(folder, 2, "test"), "max_new_tokens": 4},
    }
    typed = [f"+data.{name}.{key}={value}" for name, entry in entries.items() for key, value in entry.items()]
    small = "data.batch_size=3", "data.max_tiles=1", "data.steps_per_epoch=2", "trainer.max_steps=6", "model.width=32"
    spoil = f"+callbacks.spoil._target_={__name__}.SpoilInStep5"
    results = train(folder / "run", "data=custom", *typed, *small, spoil, "logger=tensorboard")
    return SimpleNamespace(folder=folder / "run", results=results, predictions=folder / "run/predictions")


@pytest.mark.slow
def test_a_holdout_has_predictions_whose_scores_average_to_those_of_the_entry(run):
    for stage, path, count in (("val", "val/c.jsonl", 5), ("test", "c.jsonl", 2)):
        lines = jsonl(run.predictions / path)
        assert len(lines) == count and all(isinstance(line["prediction"], str) for line in lines)
        assert all(set(line["scores"]) == {"cider", "bleu4", "rouge_l"} for line in lines)
        for name in ("cider", "rouge_l"):
            mean = np.mean([line["scores"][name] for line in lines])
            assert mean == pytest.approx(run.results[f"{stage}/c/{name}"], rel=1e-4)
        losses = [line["loss"] for line in lines]
        assert min(losses) < run.results[f"{stage}/c/loss"] < max(losses)


@pytest.mark.slow
def test_an_entry_without_a_metric_has_every_loss_and_eight_predictions(run):
    lines = jsonl(run.predictions / "val/talk.jsonl")
    assert [line["prediction"] is not None for line in lines] == [True] * 8 + [False] * 2
    assert np.mean([line["loss"] for line in lines]) == pytest.approx(run.results["val/talk/loss"], rel=1e-4)


@pytest.mark.slow
def test_the_files_say_their_step_and_those_of_the_best_checkpoint_are_kept(run, tmp_path):
    def steps(path):
        return {line["step"] for line in jsonl(run.predictions / path)}

    best = run.folder / "checkpoints/best.ckpt"
    assert torch.load(best, weights_only=True)["global_step"] == 4
    assert (steps("val/c.jsonl"), steps("val_best/c.jsonl"), steps("c.jsonl")) == ({6}, {4}, {4})
    train(tmp_path, "mode=validate", f"ckpt={best}")
    for name in ("c", "talk"):
        assert jsonl(tmp_path / f"predictions/val/{name}.jsonl") == jsonl(run.predictions / f"val_best/{name}.jsonl")


@pytest.mark.slow
def test_tensorboard_gets_the_same_four_samples_at_each_validation_and_their_text_stays_text(run):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.plugin_util import markdown_to_safe_html

    pictures, texts = defaultdict(dict), defaultdict(dict)
    for file in run.folder.rglob("events.out.tfevents.*"):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("image"):
                    pictures[value.tag][event.step] = Image.open(io.BytesIO(value.image.encoded_image_string))
                elif value.tag.endswith("/text_summary"):
                    texts[value.tag.removesuffix("/text_summary")][event.step] = value.tensor.string_val[0].decode()
    assert set(pictures) == set(texts) == {f"val/{name}/sample_{n}" for name in ("c", "talk") for n in range(4)}
    for number, line in enumerate(jsonl(run.predictions / "val/c.jsonl")[:4]):
        tag, size = f"val/c/sample_{number}", (SIDE, SIDE * 3 // 4)
        image = np.asarray(Image.open(line["image"]).resize(size, Image.Resampling.BICUBIC), float)
        assert list(pictures[tag]) == [2, 4, 6] and all(f" {line['key']} " in text for text in texts[tag].values())
        for logged in pictures[tag].values():
            assert np.abs(np.asarray(logged)[MARGIN : MARGIN + size[1], MARGIN : MARGIN + SIDE] - image).mean() < 3
        assert texts[tag][6].split("Prediction:")[1].split() == line["prediction"].split()
    assert "# &lt;b&gt;猫&lt;/b&gt;\n\n*x*" in markdown_to_safe_html(texts["val/talk/sample_0"][2])


def test_a_picture_has_the_true_box_on_the_left_and_the_predicted_one_on_the_right(tmp_path):
    Image.new("RGB", (2 * SIDE, SIDE), "grey").save(tmp_path / "a.png")
    target = Target("a/1", "Find it.", objects=(Object("", (100, 40, 300, 200)),))
    said = Prediction("it", (Object("", (400, 100, 700, 360)),))
    pixels = np.asarray(side_by_side(sized(ImageRef(str(tmp_path / "a.png"))), Outcome(0, target, 1, 1, said)))
    for colour, left, box in ((TRUE, MARGIN, (50, 20, 150, 100)), (PREDICTED, SIDE + 2 * MARGIN, (200, 50, 350, 180))):
        ys, xs = np.nonzero((pixels[MARGIN : MARGIN + SIDE // 2] == colour).all(axis=2))
        assert (xs.min() - left, ys.min(), xs.max() - left, ys.max()) == pytest.approx(box, abs=1)


@settings(max_examples=15)
@given(text=st.text(), number=st.floats())
@example(text="a\x1c\u2029\0אב\ud800" * 999, number=1e30)
def test_whatever_a_model_writes_can_be_drawn(tmp_path_factory, text, number):
    image = sized(ImageRef(str(picture(tmp_path_factory.getbasetemp() / "drawn_on.png"))))
    said = Prediction(text, (Object(text, (0, 0, number, number)),), ((number, 1),))
    assert side_by_side(image, Outcome(0, Target("a/1", text), 1, 1, said)).width == 2 * SIDE + 3 * MARGIN


def test_a_box_that_was_predicted_on_the_last_image_is_not_drawn_on_the_first(tmp_path):
    first, last = (sized(ImageRef(str(picture(tmp_path / f"{n}.png", seed=n)))) for n in range(2))

    def drawn(images, *objects):
        outcome = Outcome(0, Target("a/1"), 1, 1, Prediction("it", objects))
        return picture_of(Sample("1", images=images), outcome).tobytes()

    box = Object("", (5, 5, 20, 20))
    assert drawn((first,), box) != drawn((first,)) == drawn((first, last), box)


def test_a_file_name_that_is_not_utf8_is_written_and_reads_back(tmp_path):
    name = os.fsdecode("café.png".encode("latin-1"))
    write_predictions(tmp_path, "val", "a", [Outcome(0, Target("a/猫", image=name))], step=1)
    assert [(line["key"], line["image"]) for line in jsonl(tmp_path / "predictions/val/a.jsonl")] == [("a/猫", name)]


class BlockPredictions(Callback):
    """Puts a file where the folder is to be, and notes how many tokens each validation asks for."""

    lengths: ClassVar = []

    def on_train_start(self, trainer, module):
        (Path(trainer.default_root_dir) / "predictions").touch()
        generate = module.model.generate

        def noted(**options):
            self.lengths.append(options["max_new_tokens"])
            return generate(**options | {"max_new_tokens": 1})

        module.model.generate = noted


@pytest.mark.slow
def test_predictions_that_no_score_needs_are_short_and_cannot_end_a_training(tmp_path):
    talk = write_json(tmp_path / "talk.json", [chat(f"Say {n}", "red box " * 200, id=n) for n in range(4)])
    halved = write_json(tmp_path / "halved.json", [chat("Say", text) for text in ("red", "half an emoji: \ud83d")])
    block = f"callbacks.block._target_={__name__}.BlockPredictions"
    small = "trainer.max_steps=1", "model.width=32", "data.batch_size=2"
    with pytest.warns(LitMMWarning, match="cannot write .*talk.jsonl.* Training goes on"):
        results = train(tmp_path / "run", talk, "data.holdout=2", f"data.val={halved}", block, *small)
    assert results["val/talk/samples"] == 2 and max(BlockPredictions.lengths) == 128

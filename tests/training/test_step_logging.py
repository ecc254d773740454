"""One packed run with accumulation and a bad image, held against what a callback saw of its batches."""

import math
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning import Callback
from torch.nn.functional import cross_entropy

from lit_mm import Pipeline
from lit_mm.tools.review.curves import curves
from lit_mm.tools.review.spikes import replay
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedPlace, LoggedScores, LoggedStep
from tests.support import captions, chat, jsonl, on_ranks, picture, train, write_json

pytestmark = pytest.mark.slow

SEEN = SimpleNamespace()


class Killed(BaseException):
    """Ends a run with no chance to save."""


class Witness(Callback):
    """Takes each sample's loss from the model's whole logits, before the step changes the weights."""

    def on_train_start(self, trainer, module):
        vars(SEEN).update(samples=defaultdict(list), cards=defaultdict(list), written={}, pipeline=module.data.pipeline)

    def on_train_batch_start(self, trainer, module, batch, _):
        step = trainer.global_step + 1
        with torch.no_grad():
            logits = module.model(**batch.model_inputs()).logits
        losses = cross_entropy(logits[:, :-1].transpose(1, 2), batch.labels[:, 1:], reduction="none")
        for keys, lengths, row, labels in zip(batch.keys, batch.lengths, losses, batch.labels, strict=True):
            for at, key in enumerate(keys):
                start, end = sum(lengths[:at]), sum(lengths[: at + 1])
                tokens = int((labels[start:end] != -100).sum())
                SEEN.samples[step].append((key, float(row[start : end - 1].sum()) / tokens, tokens))
        SEEN.cards[step] += SEEN.pipeline.entry("c", "train").producer.cards(batch)
        SEEN.written[step] = len(logged(module.data.options.run_dir))


class KillInStep8(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            raise Killed


def logged(folder, kind=LoggedStep):
    return [record for record in step_log.read(Path(folder)) if isinstance(record, kind)]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    entries = [f"+data.train.{name}.path={captions(folder, size, name)['path']}" for name, size in (("c", 9), ("d", 5))]
    chats = write_json(folder / "chats.json", [chat(f"Say {n}", "box", id=n) for n in range(3)])
    val = f"+data.val.c.path={chats}", "+data.val.c.max_new_tokens=2"
    (image := folder / "c/c3.png").write_bytes(image.read_bytes()[:-200])  # Only decoding shows this.
    data = "data.packing=true", "data.max_length=128", "data.max_tiles=1", "data.steps_per_epoch=5"
    trainer = "trainer.max_steps=10", "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=3"
    more = "data.error_budget=0.3", "+data.train.d.augment=true", "model.width=32", "validate_first=true"
    return "data=custom", *entries, *val, *data, *trainer, *more


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with mock.patch("lit_mm.training.callbacks.step_logging._STEPS_BETWEEN_PLACES", 4):
        results = train(folder, *options, "data.batch_size=2", f"+callbacks.witness._target_={__name__}.Witness")
    return SimpleNamespace(folder=folder, results=results, **vars(SEEN))


def test_each_step_has_the_keys_losses_and_tokens_of_the_samples_that_it_trained_on(whole):
    steps = logged(whole.folder)
    assert [step.step for step in steps] == list(range(1, 11))
    for step in steps:
        keys, losses, tokens = map(list, zip(*whole.samples[step.step], strict=True))
        assert (step.keys, step.terms) == (keys, tokens) and step.losses == pytest.approx(losses, rel=1e-4)
        assert len(step.rows) == 4 < len(keys) and "c/3" not in keys
    assert [line["key"] for line in jsonl(whole.folder / "skipped.jsonl")] == ["c/3"]


def test_losses_are_fetched_only_when_the_run_logs_validates_or_saves(whole):
    assert list(whole.written.values()) == [0, 0, 0, 3, 3, 5, 6, 6, 6, 9]


def test_a_replay_from_any_earlier_place_gives_the_texts_and_pixels_that_the_step_saw(whole):
    def shown(cards):
        return [(card.key, card.spans, card.figures) for card in cards]

    places = logged(whole.folder, LoggedPlace)
    assert [place.step for place in places] == [0, 6]
    for step in logged(whole.folder):
        for place in (place for place in places if place.step < step.step):
            rows = replay(whole.pipeline, place, step, range(4))
            assert shown(card for row in rows.values() for card in row) == shown(whole.cards[step.step])


def test_the_curves_have_every_step_and_validation(whole):
    found = {curve.name: dict(zip(curve.steps, curve.values, strict=True)) for curve in curves(whole.folder)}
    assert list(found) == ["train/loss", "train/c/loss", "train/d/loss", "val/loss", "val/c/loss"]
    assert list(found["train/loss"]) == list(range(1, 11)) and list(found["val/loss"]) == [0, 5, 10]
    ours = found["train/loss"][10], found["val/loss"][0], found["val/loss"][10]
    assert ours == pytest.approx([whole.results[name] for name in ("train/loss", "before/loss", "val/loss")], rel=1e-4)


def test_a_killed_run_that_resumes_on_two_ranks_logs_each_step_once_as_one_rank_does(options, whole, tmp_path):
    with pytest.raises(Killed):
        train(tmp_path, *options, "data.batch_size=2", f"+callbacks.kill._target_={__name__}.KillInStep8")
    assert logged(tmp_path)[-1].step == 6  # The checkpoint is of step 5.
    with open(tmp_path / "steps.jsonl", "a") as file:
        file.write('{"step":7,"batches":[12,14],"ke')
    ranks = "trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"
    on_ranks(f"ckpt={tmp_path / 'checkpoints/last.ckpt'}", "data.batch_size=1", *ranks)
    for ours, theirs in zip(logged(tmp_path), logged(whole.folder), strict=True):
        assert (ours.step, ours.batches, ours.rows, ours.terms) == (
            theirs.step,
            theirs.batches,
            theirs.rows,
            theirs.terms,
        )
        assert ours.losses == pytest.approx(theirs.losses, rel=1e-3)
    assert [record.step for record in logged(tmp_path, LoggedScores)] == [0, 5, 10]
    (*_, place), (*_, last) = logged(tmp_path, LoggedPlace), logged(tmp_path)
    cards = [card for row in replay(whole.pipeline, place, last, range(4)).values() for card in row]
    assert place.step == 5 and [card.spans for card in cards] == [card.spans for card in whole.cards[10]]
    ours, theirs = (jsonl(folder / "predictions/val/c.jsonl") for folder in (tmp_path, whole.folder))
    assert ours == [line | {"loss": pytest.approx(line["loss"], rel=1e-3)} for line in theirs]
    assert [line["prediction"] is not None for line in ours] == [True] * 3


def test_a_preference_pair_is_logged_with_its_dpo_loss_and_replayed_with_both_answers(tmp_path):
    pairs = [
        {"id": n, "image": picture(tmp_path / f"{n}.png", seed=n).name, "prompt": "What?"}
        | {"chosen": f"red {n}", "rejected": f"blue {n}"}
        for n in range(6)
    ]
    path = write_json(tmp_path / "pairs.jsonl", pairs)
    entry = {"path": str(path), "task": "preference", "holdout": 2, "max_new_tokens": 2}
    typed = (f"+data.train.p.{key}={value}" for key, value in entry.items())
    results = train(run := tmp_path / "run", "data=custom", *typed, "data.batch_size=2", "model.width=32")
    (place,), (first, second) = logged(run, LoggedPlace), logged(run)
    # Before the first step the model is its own reference.
    assert first.terms == [1, 1] and first.losses == pytest.approx([math.log(2)] * 2, rel=1e-4)
    rows = replay(Pipeline(train={"p": entry}, processor="tiny", batch_size=2), place, second, range(2))
    for key, (card,) in zip(second.keys, rows.values(), strict=True):
        chosen, rejected = (text for text, has_loss in card.spans if has_loss)
        assert f"red {key[2:]}" in chosen and f"blue {key[2:]}" in rejected
    lines = jsonl(run / "predictions/val/p.jsonl")
    assert all(line["prediction"] is not None and line["rejected"] == f"blue {line['key'][2:]}" for line in lines)
    margins = [line["scores"]["reward_margin"] for line in lines]
    assert sum(margins) / 2 == pytest.approx(results["val/p/reward_margin"], rel=1e-4)

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lit_mm import Pipeline
from lit_mm.tools.review.spikes import rises, spikes, spiking_steps
from tests.support import batches, captions, command, jsonl, keys_of, module, train, wait_for, write_json
from tests.tools.review.test_page import Page

STEPS, PLANTED = 48, 40
OPTIONS = {"batch_size": 4, "max_tiles": 1, "group_by_length": False}


def falling(seed, noise, steps=1000):
    """A loss that falls fast and then slowly, times a skewed noise."""
    level = 0.5 + 6 / (1 + np.arange(steps) / 20)
    return dict(enumerate(level * np.random.default_rng(seed).gamma(noise**-2, noise**2, steps), 1))


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_a_noisy_falling_loss_has_no_spike_and_planted_ones_are_all_found(noise):
    for seed in range(3):
        losses, planted = falling(seed, noise), {200, 201, 500, 1000}
        assert rises(losses) == {}
        assert set(rises(losses | dict.fromkeys(planted, 7.0))) == planted


def test_a_loss_that_jumps_and_stays_is_a_spike_where_it_jumps():
    losses = {step: loss + 3 * (step >= 300) for step, loss in falling(0, 0.05).items()}
    found = rises(losses)
    assert min(found) == 300 and max(found) < 310 and found[300].usual == pytest.approx(0.9, abs=0.1)


def test_a_loss_that_is_not_finite_is_a_spike_also_in_a_short_run():
    assert rises({}) == rises({1: 9.0, 2: 1.0}) == {}
    found = rises({1: 3.0, 2: math.nan, 3: 1.0})
    assert list(found) == [2] and found[2].usual == 3 and found[2].height == math.inf


def test_a_rare_entry_that_is_always_hard_makes_no_spike_until_it_is_harder():
    easy, hard = falling(0, 0.05), dict.fromkeys(range(100, 1000, 50), 9.0) | {800: 20.0}
    whole = easy | {step: (easy[step] + loss) / 2 for step, loss in hard.items()}
    assert set(rises(whole)) == set(hard)
    assert set(spiking_steps({"train/loss": whole, "train/easy/loss": easy, "train/hard/loss": hard})) == {800}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One pass over captions, of which those that one step draws are random letters."""
    folder = tmp_path_factory.mktemp("garbage")
    path = Path(captions(folder, 4 * STEPS, "c")["path"])
    planted = keys_of(batches(module(train={"c": str(path)}, **OPTIONS), PLANTED)[-1:])
    records, rng = jsonl(path), np.random.default_rng(0)
    garbage = {key: "".join(rng.choice(list("qxzjvkw7#"), 20)) for key in planted}
    write_json(path, [record | {"caption": garbage.get(f"c/{record['id']}", record["caption"])} for record in records])
    options = (f"data.{name}={value}" for name, value in OPTIONS.items())
    train(folder / "run", "data=custom", f"+data.train.c.path={path}", *options, "model.width=32", "logger=[]")
    return SimpleNamespace(folder=folder / "run", data=path, garbage=garbage)


def found_with(run, data):
    notes = []
    return spikes(run.folder, Pipeline(train={"c": str(data)}, processor="tiny", **OPTIONS), notes.append), notes


@pytest.mark.slow
def test_a_planted_batch_of_garbage_is_the_only_spike_and_its_cards_show_the_garbage(run):
    (spike,), notes = found_with(run, run.data)
    assert spike.step == PLANTED and spike.loss > 1.5 * spike.usual and not notes
    assert {sample.key for sample in spike.samples} == set(run.garbage)
    assert [sample.loss for sample in spike.samples] == sorted((sample.loss for sample in spike.samples), reverse=True)
    for sample in spike.samples:
        (answer,) = (text for text, has_loss in sample.card.spans if has_loss)
        assert run.garbage[sample.key] in answer and sample.card.supervised == sample.tokens and sample.card.figures


def test_the_page_marks_the_planted_batch_and_names_and_shows_its_samples(run, browser):
    assert f"spikes at the steps {PLANTED}." in command("review", run.folder)
    page = Page(browser, run.folder / "review.html")
    wait_for(lambda: page.texts("circle.spike"), 20)
    page.click("circle.spike")
    shown = dict(zip(page.texts("#spike h3"), page.texts("#spike mark"), strict=True))
    assert shown.keys() == run.garbage.keys() and all(text in shown[key] for key, text in run.garbage.items())


@pytest.mark.slow
@pytest.mark.parametrize("change", ["captions", "image"])
def test_after_a_change_to_the_data_the_samples_are_named_and_not_shown(run, tmp_path, change):
    data = shutil.copytree(run.data.parent, tmp_path / "c") / run.data.name
    if change == "captions":
        write_json(data, [record | {"caption": "mended"} for record in jsonl(data)])
    else:
        (image := data.with_name(f"c{min(run.garbage)[2:]}.png")).write_bytes(image.read_bytes()[:-200])
    (spike,), (note,) = found_with(run, data)
    assert {sample.key: sample.card for sample in spike.samples} == dict.fromkeys(run.garbage)
    assert f"step {PLANTED} are named but not shown, as the data has changed" in note
    assert ("fingerprint" if change == "captions" else min(run.garbage)) in note

"""The checkpoints that earlier releases wrote resume, test and export as they did then."""

import gzip
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from lit_mm.pipeline.progress import Progress
from lit_mm.tasks.fewshot_classification import FewshotClassification
from tests.released import cases
from tests.released.cases import CASES, FIXTURES, read_as_released, recorded
from tests.support import command


class OneObject(FewshotClassification):
    """Asks about one object of each image, as the releases did."""

    each_question = None


def shared_part(found, released):
    """Outputs may gain keys, so only those that the release had are compared."""
    return {key: found.get(key) for key in released}


def assert_same_progress(found, released):
    assert (found["keys"], found["global_step"]) == (released["keys"], released["global_step"])
    stream, released_stream = found["stream"], released["stream"]
    for field in ("batches", "cursors", "global_batch", "accumulation", "steps_per_epoch"):
        assert stream[field] == released_stream[field], field
    assert Progress.from_state(released_stream).changes(stream["identity"]) == []


def assert_same_learning(found, released):
    """How far each weight moved depends on the optimizer's stored moments and on the schedule too."""
    assert found["loss"] == pytest.approx(released["loss"], rel=2e-3)
    assert found["distances"] == pytest.approx(released["distances"], rel=2e-2, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", read_as_released())
def test_a_checkpoint_resumes_to_the_same_samples_loss_and_weights(name, root):
    found, released = cases.resume(name, root), recorded(name, "resume")
    assert_same_progress(found, released)
    assert_same_learning(found, released)


def test_a_checkpoint_over_fields_that_are_now_read_resumes_to_the_same_samples(root):
    assert_same_progress(cases.resume("unread_fields", root), recorded("unread_fields", "resume"))


def test_a_checkpoint_over_fields_that_are_now_read_tests_the_same_samples(root):
    found, released = cases.score("unread_fields", root), recorded("unread_fields", "score")
    for entry, lines in released["predictions"].items():
        assert [line["key"] for line in found["predictions"][entry]] == [line["key"] for line in lines]


def test_a_stock_trainers_checkpoint_of_a_users_own_module_resumes(root):
    found, released = cases.resume_own_module(root), recorded("own_module", "resume")
    assert_same_progress(found, released)
    assert_same_learning(found, released)


@pytest.mark.slow
@pytest.mark.parametrize("name", read_as_released())
def test_a_checkpoint_tests_to_the_same_scores_and_predictions(name, root, monkeypatch):
    if name == "fewshot":
        monkeypatch.setitem(CASES[name].data["test"]["shapes"], "task", {"name": f"{__name__}.OneObject", "n_way": 2})
    found, released = cases.score(name, root), recorded(name, "score")
    for entry, lines in released["predictions"].items():
        scores = {key: value for key, value in released["scores"].items() if key.split("/")[1] == entry}
        scores.pop(f"test/{entry}/unparsed", None)  # The releases took an answer without any box for a parsed one.
        assert scores and shared_part(found["scores"], scores) == pytest.approx(scores, rel=2e-3)
        for ours, line in zip(found["predictions"][entry], lines, strict=True):
            loss = {"loss": pytest.approx(line["loss"], rel=1e-4)} if "loss" in line else {}  # CPUs round differently.
            assert shared_part(ours, line) == line | loss


@pytest.mark.slow
def test_a_releases_one_question_of_each_image_is_among_todays(root):
    found, released = (
        run["predictions"]["shapes"] for run in (cases.score("fewshot", root), recorded("fewshot", "score"))
    )
    asked = [(line["key"].partition("#q")[0], line["answers"]) for line in found]
    assert list(dict(asked)) == [line["key"] for line in released]
    assert all((line["key"], line["answers"]) in asked for line in released)
    assert len(found) > len(released)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_exports_to_the_same_logits_in_plain_transformers(name, root):
    found, released = cases.export(name, root), recorded(name, "export")
    assert found["input_ids"] == released["input_ids"]
    assert found["logits"] == pytest.approx(released["logits"], abs=1e-3)


def test_no_fixture_holds_a_path_of_the_machine_that_wrote_it():
    files = [file for file in FIXTURES.rglob("*") if file.is_file()]
    assert files
    for file in files:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert not re.search(rb"/(tmp|work|root|home)", content), file


def test_a_checkpoint_exports_in_float32_though_its_base_has_16_bits(root):
    base = root / "models" / "gemma3"
    AutoModelForImageTextToText.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(root / "halved")
    for file in base.glob("*.json"):
        if not (root / "halved" / file.name).exists():
            shutil.copy(file, root / "halved")
    cases.export("gemma3", root)
    command("export", root / "runs/gemma3/checkpoints/last.ckpt", root / "out", "--base", root / "halved")
    found, expected = (load_file(root / name / "model.safetensors") for name in ("out", "exported"))
    assert {value.dtype for value in found.values()} == {torch.float32}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)

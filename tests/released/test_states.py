"""The DataModule's states, the few-shot manifests and the exclude files that earlier releases wrote."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from tests.families.zoo import all_models
from tests.released.cases import CASES, FIXTURES, WITHOUT_IDS, datamodule, described, read_as_released, recorded
from tests.support import answers, batches, coco, module

FEWSHOT = CASES["fewshot"].data["fewshot"]


def following_batches(name, root, **changes):
    """Pairs of a batch that follows the stored state, and the one that followed it in the release."""
    data, released = datamodule(name, root, **changes), recorded(name, "batches")
    data.load_state_dict(torch.load(FIXTURES / name / "state.pt", weights_only=True))
    return list(zip(map(described, batches(data, len(released))), released, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_state_resumes_to_the_same_samples(name, root):
    for batch, released in following_batches(name, root):
        assert batch["keys"] == released["keys"]


@pytest.mark.parametrize("name", read_as_released())
def test_a_state_resumes_to_the_same_tokens_and_pixels(name, root):
    for batch, released in following_batches(name, root):
        for field in ("input_ids", "labels", "position_ids"):
            assert batch[field] == released[field], field
        assert batch.get("rejected_ids") == released.get("rejected_ids")
        assert batch["pixel_means"] == pytest.approx(released["pixel_means"], abs=2)


def test_a_state_over_fields_that_are_now_read_warns_once_and_trains_on_the_corrected_labels(root):
    data = datamodule("unread_fields", root)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.load_state_dict(torch.load(FIXTURES / "unread_fields" / "state.pt", weights_only=True))
        rows = list(answers(data, batches(data, len(recorded("unread_fields", "batches")))))
    assert sum("that are now read" in str(warning.message) for warning in caught) == 1
    flagged = [(prompt, labels) for key, prompt, labels in rows if key.startswith("flags/")]
    assert flagged
    for prompt, labels in flagged:
        assert "assistant\na " in prompt
        assert labels in ("red<|im_end|>", "green<|im_end|>", "blue<|im_end|>")
    asked = [prompt for key, prompt, _ in rows if key.startswith("options/")]
    assert asked and all(colour in prompt for prompt in asked for colour in ("red", "green", "blue"))


def test_a_state_brings_its_shots_to_a_run_that_would_draw_others(root):
    for batch, released in following_batches("fewshot", root, fewshot={**FEWSHOT, "seed": 8, "k_shot": 3}):
        assert (batch["keys"], batch["input_ids"]) == (released["keys"], released["input_ids"])


def shots_of(root, **changes):
    """The manifest, and the boxes in its details, as a run with these few-shot settings writes them."""
    datamodule("fewshot", root, fewshot={**FEWSHOT, **changes}, run_dir=str(root / "run"))
    manifest = json.loads((root / "run/novel_sample_dict.json").read_text())
    return manifest, json.loads((root / "run/novel_sample_dict.details.json").read_text())["shots"]


def released_shots():
    return recorded("fewshot", "novel_sample_dict"), recorded("fewshot", "novel_sample_dict.details")["shots"]


def test_the_same_seed_draws_the_same_shots(root):
    assert shots_of(root) == released_shots()


def test_a_manifest_and_its_details_give_their_shots_whatever_the_seed(root):
    assert shots_of(root, seed=8) != released_shots()
    assert shots_of(root, seed=8, manifest=str(FIXTURES / "fewshot/novel_sample_dict.json")) == released_shots()


def images_of(data, name):
    dataset = data.pipeline.datasets["train"][name]
    return sorted(int(Path(dataset.visit(number).sample.image.path).stem) for number in range(len(dataset)))


@pytest.mark.parametrize("name", WITHOUT_IDS)
def test_an_exclude_file_over_records_without_ids_leaves_out_the_same_records(name, root):
    assert images_of(datamodule("lora_2", root), name) == [0, 2, 3, 5, 6, 8, 9, 10, 11]


def test_a_manifest_over_records_without_ids_gives_the_same_shots_whatever_the_seed(root):
    def shots(**changes):
        return images_of(datamodule("fewshot_2", root, fewshot=CASES["fewshot_2"].data["fewshot"] | changes), "shapes")

    manifest = str(FIXTURES / "fewshot_2/novel_sample_dict.json")
    assert shots(seed=9) != shots(seed=9, manifest=manifest) == [1, 2, 4, 8]


def test_an_earlier_state_keeps_the_form_of_boxes_that_was_the_default_unless_one_is_named(tmp_path):
    processor, config = all_models()["qwen3_vl"]()
    given = {"train": {"a": coco(tmp_path, {1: [("cat", [0, 0, 32, 24])]})}, "processor": processor}

    def after(state, **named):
        data = module(**given, model_config=config, batch_size=1, **named)
        data.load_state_dict(state)
        return data.state_dict(), next(answers(data, batches(data, 1)))[2]

    state = module(**given, model_config=config).state_dict()
    earlier = {name: state[name] for name in ("version", "stream", "fewshot", "family")}
    later, answer = after(earlier)
    assert answer.startswith("cat [0.000,") and after(later)[1] == answer
    assert after(state)[1] == after(earlier, codec=None)[1] and "bbox_2d" in after(state)[1]

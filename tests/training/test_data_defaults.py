"""What a run chooses for boxes and for a novel phase, and what outranks that."""

import pytest
import torch
import transformers
import yaml

from lit_mm.cli.compose import compose
from lit_mm.training.config.resolving import resolve
from tests.families.zoo import released
from tests.support import captions, coco, command

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
CROPS_AND_FLIPS = {"geometry": [{"name": "crop", "scale": [0.5, 1.0]}, "flip", {"name": "flip", "vertical": True}]}
NOVEL = ("experiment=fewshot_novel", "data.fewshot.novel=[dog]")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    for name in ("llava", "qwen2_vl"):
        processor, config = released.MODELS[name]()
        processor.save_pretrained(folder / name)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def pets(folder):
    return coco(folder, {key: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])] for key in range(4)}, "pets")["path"]


def model(folder, name="llava"):
    return "model=hf", f"model.name={folder / name}"


def recipe(*words):
    """Rate, the tower's rate, frozen parts, least steps, and each train entry's augmentation."""
    settings = resolve(compose(words))
    rates = settings.model["lr"], settings.model["vision_lr"], list(settings.model["freeze"])
    augment = [entry.get("augment") for entry in settings.data["train"].values()]
    return (*rates, settings.data["min_steps_per_epoch"], *augment)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", (1e-4, 2e-5, [], 1200, CROPS_AND_FLIPS)),
        ("data.batch_size=16 data.task=fewshot_detection", (1e-4, 2e-5, [], 600, CROPS_AND_FLIPS)),
        ("data.task=rec", (1e-4, 2e-5, [], 1200, None)),
        ("data.task=reg", (1e-5, None, ["vision"], 1, None)),
        ("model.lr=1e-5 data.augment=false trainer.max_steps=30", (1e-5, 1e-5, [], 30, False)),
        ("model.freeze=[vision] model.vision_lr=0.1 trainer.max_epochs=3", (1e-4, 0.1, ["vision"], 1, CROPS_AND_FLIPS)),
        ("default_epochs=3 model.feature_cache_gb=1", (1e-4, None, ["vision"], 1, None)),
        (" ".join(NOVEL), (1e-4, 2e-5, [], 1200, CROPS_AND_FLIPS)),
    ],
)
def test_a_model_that_cannot_ground_gets_the_recipe_where_nothing_is_typed(folder, pets, words, expected):
    assert recipe(pets, *model(folder), *words.split()) == expected


def test_a_model_that_grounds_keeps_its_settings_and_gets_a_length_only_for_shots(folder, pets):
    assert recipe(pets, *model(folder, "qwen2_vl")) == (1e-5, None, ["vision"], 1, None)
    assert recipe(pets, *model(folder, "qwen2_vl"), *NOVEL) == (1e-5, None, ["vision"], 1200, None)


def test_a_few_boxes_in_a_mix_do_not_set_its_rate_and_length(folder, pets):
    words = pets, captions(folder, 12)["path"], *model(folder)
    assert recipe(*words) == (1e-5, 1e-5, [], 1, CROPS_AND_FLIPS, None)
    assert recipe(*words, "data.train.pets.repeat=4") == (1e-4, 2e-5, [], 1200, CROPS_AND_FLIPS, None)


def test_the_share_of_boxes_is_that_of_the_shots(folder, pets, tmp_path):
    words = pets, captions(tmp_path, 3)["path"], *model(folder), *NOVEL, "data.fewshot.balanced=false"
    assert [recipe(*words, f"data.fewshot.k_shot={k}")[0] for k in (1, 4)] == [1e-5, 1e-4]


@pytest.mark.parametrize("phase", ["fewshot_base", "fewshot_novel"])
def test_a_detector_keeps_its_rates_and_length_in_both_phases(pets, phase):
    settings = resolve(compose([pets, "model=detector", f"experiment={phase}", "data.fewshot.novel=[dog]"]))
    assert (settings.model["lr"], settings.model["vision_lr"], settings.trainer["max_steps"]) == (1e-4, 1e-5, -1)
    assert settings.default_epochs * settings.data["min_steps_per_epoch"] == 1500
    assert settings.data["steps_per_epoch"] is None


def test_the_run_trains_the_tower_records_its_choices_and_resumes_with_them(folder, pets, tmp_path):
    words = pets, *model(folder), f"run_dir={tmp_path}", "data.num_workers=0", "trainer.accelerator=cpu"
    printed = command("train", *words, "data.batch_size=1", "trainer.max_steps=2")
    (line,) = (line for line in printed.splitlines() if line.startswith("Chosen"))
    assert "model.lr=0.0001" in line and "train.pets" in line
    config, last = yaml.safe_load((tmp_path / "config.yaml").read_text()), tmp_path / "checkpoints/last.ckpt"
    assert config["model"]["lr"] == 1e-4 and config["data"]["train"]["pets"]["augment"] == CROPS_AND_FLIPS
    (optimizer,) = torch.load(last, weights_only=True)["optimizer_states"]
    rates = {group["part"]: group["initial_lr"] for group in optimizer["param_groups"]}
    assert rates == {"vision": 2e-5, "projector": 1e-4, "language": 1e-4}
    for again in ((), words):
        assert recipe(*again, f"ckpt={last}") == (1e-4, 2e-5, [], 2, CROPS_AND_FLIPS)
    assert "Chosen" not in command("train", *words, f"ckpt={last}", "trainer.max_steps=3")

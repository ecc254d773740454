import json
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as hf
from PIL import Image

from lit_mm import MultimodalDataModule
from lit_mm.cli.compose import compose
from lit_mm.errors import LitMMWarning
from lit_mm.models.detector import Detector, classes_of
from lit_mm.models.detector_pass import DetectorPass, Truth, detections
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.config import precision
from lit_mm.training.config.resolving import resolve
from lit_mm.training.run.preparing import checked_model, prepared_data
from tests.support import batches, coco, command, jsonl, module, refusal, train
from tests.training.detectors import CLASSES, save_detector
from tests.training.test_export import card_of

KINDS = ["detr", "deformable_detr", "rt_detr", "d_fine", "grounding_dino"]
SCENES = {key: [("cat", [4 + key, 4, 30, 24]), ("red dog", [32, 10 + key, 60, 44])] for key in range(4)} | {9: []}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda kind: save_detector(kind, tmp_path_factory.mktemp(kind)))


def settings(published, folder, kind="detr"):
    paths = [coco(folder / name, SCENES, name)["path"] for name in ("cells", "others")]
    model = ["model=detector", f"model.name={published(kind)}", "threads=1"]
    return [paths[0], f"data.val={paths[1]}", *model, "data.batch_size=2", "data.steps_per_epoch=2"]


def first_batch(recipe, folder, scenes, **options):
    entry = {**coco(folder, scenes, categories=CLASSES), "task": recipe.task}
    return batches(module(train={"e": entry}, batch_size=len(scenes), **options), 1)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_the_models_own_where_nothing_is_hidden(published, tmp_path, kind):
    recipe = Detector(published(kind))
    model = recipe.build().eval()
    batch = first_batch(recipe, tmp_path, {1: [("dog", [16, 12, 48, 24])]})
    image = Image.fromarray(batch.pixels[0].permute(1, 2, 0).numpy())
    text = {"text": "bird. cat. dog."} if recipe.reads_names else {}
    inputs = recipe.processor(images=image, **text, return_tensors="pt")
    labels = [{"class_labels": torch.tensor([2]), "boxes": torch.tensor([[0.5, 0.375, 0.5, 0.25]])}]
    theirs = model(**inputs, labels=labels)
    assert DetectorPass(recipe, model, batch).outputs().loss.item() == pytest.approx(theirs.loss.item(), rel=1e-4)
    if not recipe.reads_names:
        (found,) = recipe.processor.post_process_object_detection(theirs, 0.01, [(48, 64)])
        ((said, _),) = detections(recipe, model, batch, with_loss=False)
        assert list(said.confidences) == pytest.approx(sorted(found["scores"].tolist())[::-1][:12], abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_that_is_all_crowd_teaches_no_background(published, tmp_path, kind):
    recipe = Detector(published(kind))
    model = recipe.build().train()

    batch = first_batch(recipe, tmp_path, {key: [("cat", [0, 0, 64, 48], {"iscrowd": 1})] for key in range(2)})

    def gradient(regions):
        batch.ignored = regions
        model.zero_grad()
        DetectorPass(recipe, model, batch).outputs().loss.backward()
        return max(weight.grad.abs().max() for weight in model.parameters() if weight.grad is not None)

    beyond = [regions * 9 - 200 for regions in batch.ignored]  # A random query may reach out of the image.
    assert gradient(beyond) < 1e-3 * gradient([torch.zeros(0, 4)] * 2)


def test_a_query_of_detr_also_gives_its_second_class(published, tmp_path):
    recipe = Detector(published("detr"))
    batch = first_batch(recipe, tmp_path, {1: [("cat", [1, 1, 9, 9])]})
    chances = torch.tensor([[0.5, 1e-6, 0.4, 0.1], *[[1e-6, 1e-6, 1e-6, 1]] * 11])
    outputs = SimpleNamespace(logits=chances.log()[None], pred_boxes=torch.full((1, 12, 4), 0.5))
    _, labels, confidences = DetectorPass(recipe, recipe.build(), batch).found(outputs, range(3))
    assert labels.tolist() == [0, 2] and confidences.tolist() == pytest.approx([0.5, 0.4], abs=1e-4)


def test_only_guesses_that_may_be_right_are_excused():
    true, hidden, elsewhere = [0.0, 0.0, 0.2, 0.2], [0.1, 0.0, 0.5, 0.5], [0.6, 0.6, 0.9, 0.9]
    truth = Truth(torch.tensor([true]), torch.tensor([0]), torch.tensor([hidden]), torch.tensor([True, False]))
    excused = truth.excused(torch.tensor([[0.08, 0.0, 0.2, 0.2], hidden, elsewhere]))
    assert excused.tolist() == [[False, False], [True, True], [False, True]]


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_a_known_class_keeps_its_weights_under_another_number(published, tmp_path, kind):
    recipe = Detector(published(kind))
    batch = first_batch(recipe, tmp_path, {1: [("cat", [1, 1, 9, 9])]})
    own, other = (recipe.build(classes).eval() for classes in ((), ["Dog", "bird", "cat"]))
    before, after = (DetectorPass(recipe, model, batch).outputs(with_loss=False).logits for model in (own, other))
    assert torch.allclose(before[..., [2, 0, 1]], after[..., :3], atol=1e-5)


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "grounding_dino"])
def test_a_run_is_reviewed_and_exported_with_its_own_boxes(published, tmp_path, kind):
    run = tmp_path / "run"
    metrics = train(run, *settings(published, tmp_path, kind), "trainer.max_steps=2", "model.size=96")
    assert {"val/others/map_50/red dog", "val/others/loss", "train/loss"} <= set(metrics)
    for entry in ("val.others", "train.cells"):
        command("review", run, "--entry", entry, "--json", tmp_path / f"{entry}.json")
        assert "red dog" in (tmp_path / f"{entry}.json").read_text()
    said = command("export", run / "checkpoints/last.ckpt", tmp_path / "export", "--replay", 2)
    assert ("not compared" if kind == "grounding_dino" else "2 of 2 images have the run's boxes") in said
    line = jsonl(run / "predictions/val/others.jsonl")[0]
    if kind == "grounding_dino":
        assert hf.AutoModelForZeroShotObjectDetection.from_pretrained(tmp_path / "export").num_parameters()
        return
    found = card_of(tmp_path / "export")["pipe"](line["image"], threshold=0.01)
    best = max(found, key=lambda item: item["score"])
    assert best["label"] == line["boxes"][0]["category"]
    assert best["score"] == pytest.approx(line["boxes"][0]["confidence"], abs=2e-3)


def test_a_resume_ends_with_the_weights_of_an_unbroken_run(published, tmp_path):
    common = [*settings(published, tmp_path), "schedule=constant", "model.warmup=0"]
    train(tmp_path / "whole", *common, "trainer.max_steps=4")
    train(tmp_path / "parts", *common, "trainer.max_steps=2")
    train(tmp_path / "parts", f"ckpt={tmp_path}/parts/checkpoints/last.ckpt", "trainer.max_steps=4")
    whole, parts = (Checkpoint.open(tmp_path / name / "checkpoints/last.ckpt").tensors() for name in ("whole", "parts"))
    assert whole.keys() == parts.keys() and all(torch.equal(whole[name], parts[name]) for name in whole)
    data = MultimodalDataModule.load_from_checkpoint(tmp_path / "whole/checkpoints/last.ckpt")
    assert batches(data, 1)[0].classes == ["cat", "red dog"]


def test_a_novel_phase_adds_its_class_and_prediction_needs_only_the_checkpoint(published, tmp_path, capsys):
    common = [*settings(published, tmp_path), "trainer.max_steps=1", "data.fewshot.novel=[cat]"]
    train(tmp_path / "base", *common, "data.fewshot.phase=base")
    base = Checkpoint.open(tmp_path / "base/checkpoints/last.ckpt")
    novel = ["data.fewshot.phase=novel", "data.fewshot.k_shot=1", f"init_from={base.path}", "model.lr=1e-12"]
    assert "val/others/map_50/novel" in train(tmp_path / "novel", *common, *novel)
    later, head = Checkpoint.open(tmp_path / "novel/checkpoints/last.ckpt"), "model.class_labels_classifier.weight"
    assert (base.classes, later.classes) == (["red dog"], ["cat", "red dog"])
    assert torch.allclose(later.tensors()[head][1:], base.tensors()[head], atol=1e-6)
    train(tmp_path / "new", tmp_path / "cells/cells0.png", "mode=predict", f"ckpt={later.path}")
    (line,) = jsonl(tmp_path / "new/predictions/cells0.jsonl")
    assert {box["category"] for box in line["boxes"]} <= {"cat", "red dog"} and line["boxes"]
    assert "holds a detector" in refusal(capsys, "chat", later.path)


@pytest.mark.parametrize("start", ["ckpt", "init_from"])
def test_weights_are_scored_with_the_slices_and_levels_of_their_training(published, tmp_path, start):
    words = settings(published, tmp_path)
    own = "data.train.cells.slices=40", "data.train.cells.levels=[0,4095]"
    train(tmp_path / "run", *words, *own, "trainer.max_steps=1")
    scoring = resolve(compose([f"{start}={tmp_path}/run/checkpoints/last.ckpt", "mode=test", words[0]]))
    (dataset,) = prepared_data(scoring, checked_model(scoring)[0]).pipeline.datasets["test"].values()
    assert (dataset.config.slices, dataset.index.levels) == (40, (0, 4095))


def test_grounding_dinos_prompt_is_made_once_and_trains_after_a_validation(published, tmp_path):
    recipe = Detector(published("grounding_dino"))
    model, batch = recipe.build(), first_batch(recipe, tmp_path, {key: [("cat", [1, 1, 9, 9])] for key in range(2)})
    with mock.patch.object(recipe.processor.tokenizer, "encode", wraps=recipe.processor.tokenizer.encode) as encode:
        with torch.inference_mode():
            detections(recipe, model, batch, with_loss=False)
        DetectorPass(recipe, model, batch).outputs().loss.backward()
    assert encode.call_count == len(CLASSES)


def test_a_published_detector_is_scored_by_the_names_of_its_own_classes(published, tmp_path):
    path = coco(tmp_path, {1: [("Cat", [4, 4, 30, 24])]})["path"]
    train(tmp_path / "run", path, "mode=test", "model=detector", f"model.name={published('rt_detr')}")
    assert {box["category"] for box in jsonl(tmp_path / "run/predictions/instances.jsonl")[0]["boxes"]} == {"Cat"}
    assert classes_of(Detector(published("rt_detr")).build()) == CLASSES


def categories_found(run, name):
    return {box["category"] for line in jsonl(run / f"predictions/{name}.jsonl") for box in line.get("boxes", ())}


def test_a_checkpoint_alone_gives_the_runs_own_boxes_where_16_bits_are_the_default(published, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "default_precision", lambda accelerator: "bf16-mixed")
    train(tmp_path / "run", *settings(published, tmp_path), "trainer.max_steps=1", "model.size=96")
    trained = jsonl(tmp_path / "run/predictions/val/others.jsonl")[0]

    def boxes(*more):
        run = tmp_path / f"with{len(more)}"
        train(run, trained["image"], "mode=predict", f"ckpt={tmp_path}/run/checkpoints/last.ckpt", *more)
        return jsonl(run / "predictions/others0.jsonl")[0]["boxes"]

    assert boxes() == trained["boxes"] != boxes("model.size=128")


def test_a_class_is_found_under_the_spelling_of_the_entry_that_is_scored(published, tmp_path):
    path = coco(tmp_path, {1: [("Cat", [4, 4, 30, 24]), ("bird", [1, 1, 9, 9])]})["path"]
    common = [*settings(published, tmp_path, "rt_detr"), "trainer.max_steps=1", "model.size=100"]
    with pytest.warns(LitMMWarning, match="test.instances: the detector has no class for bird,"):
        train(tmp_path / "run", *common, f"data.test={path}")
    assert categories_found(tmp_path / "run", "instances") == {"Cat"}


def test_prediction_is_narrowed_by_categories_and_not_by_the_labels_that_images_have(published, tmp_path):
    path = coco(tmp_path, {key: [("cat", [4, 4, 30, 24])] for key in range(3)})["path"]
    common = [path, "mode=predict", "model=detector", f"model.name={published('rt_detr')}"]
    train(tmp_path / "all", *common)
    train(tmp_path / "one", *common, "data.categories=[cat]")
    assert categories_found(tmp_path / "all", "instances") - {"cat"}
    results = json.loads((tmp_path / "all/predictions/instances.coco.json").read_text())
    assert len(results) == sum(len(line["boxes"]) for line in jsonl(tmp_path / "all/predictions/instances.jsonl"))
    assert categories_found(tmp_path / "one", "instances") == {"cat"}


def test_more_objects_than_queries_are_warned_of(published, tmp_path):
    path = coco(tmp_path, {1: [("cat", [x, 2, x + 3, 9]) for x in range(0, 52, 4)]})["path"]
    with pytest.warns(LitMMWarning, match="an image has 13 objects, and the detector finds at most 12"):
        train(tmp_path / "run", path, "mode=test", "model=detector", f"model.name={published('detr')}")


def test_punctuation_in_a_name_moves_no_class_of_grounding_dino(published, tmp_path):
    recipe = Detector(published("grounding_dino"))
    model, batch = recipe.build().eval(), first_batch(recipe, tmp_path, {1: [("dog", [16, 12, 48, 24])]})

    def loss(*classes):
        batch.classes = classes
        return DetectorPass(recipe, model, batch).outputs().loss.item()

    assert loss("?", "red.cat", "dog") == loss("unheard", "red cat", "dog")


def test_grounding_dino_is_not_asked_for_placeholders(tmp_path, capsys):
    name = save_detector("grounding_dino", tmp_path / "model", ["LABEL_0", "LABEL_1"])
    common = [coco(tmp_path, SCENES)["path"], "mode=predict", "model=detector", f"model.name={name}"]
    with pytest.raises(SystemExit):
        train(tmp_path / "none", *common)
    assert "say what to find" in capsys.readouterr().err
    train(tmp_path / "run", *common, "data.categories=[red dog]")
    assert categories_found(tmp_path / "run", "instances") == {"red dog"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.lora_rank=4", "a detector has no `lora_rank`"),
        ("data.task=rec", "`boxes` and model=detector go"),
        ("data.size=96", "keep model.size, not `size`"),
    ],
)
def test_what_a_detector_cannot_do_is_refused(published, tmp_path, capsys, change, message):
    assert message in refusal(capsys, "train", *settings(published, tmp_path), change, f"run_dir={tmp_path}/run")


@pytest.mark.slow
def test_two_ranks_train_on_images_without_boxes_and_score_each_sample_once(published, tmp_path):
    ranks = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "data.num_workers=0", "data.batch_size=1"]
    common = settings(published, tmp_path, "rt_detr")[:-2]
    command("train", *common, *ranks, "data.steps_per_epoch=4", "trainer.max_steps=4", f"run_dir={tmp_path}/run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["val/others/samples"] == 5

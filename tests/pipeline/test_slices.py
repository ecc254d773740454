import json
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.pipeline.pipeline import Process
from lit_mm.vision import rendering
from tests.support import answers, batches, coco, command, jsonl, keys_of, module, painted, perfect, train
from tests.training.detectors import save_detector

SCENES = {key: [("cat", [4 + key, 4, 14, 12]), ("dog", [20, 30 + key, 140, 90])] for key in range(4)}
WIDE = {"size": (160, 96)}


def true_answers(data, batch):
    if not hasattr(batch, "boxes"):
        return perfect(data, batch)
    kept = [~crowd for crowd in batch.crowd]
    boxes, labels = ([own[at] for own, at in zip(part, kept, strict=True)] for part in (batch.boxes, batch.labels))
    return batch.predictions(boxes, labels)


def fed_back(entry, **options):
    data = module(val={"e": entry}, **options)
    metrics = data.metrics("e", "val")
    for batch in data.val_dataloader()[0]:
        metrics.update(true_answers(data, batch), batch.targets)
    return {name: float(value) for name, value in metrics.compute().items()}


@pytest.mark.parametrize("side", [333, 700])
def test_the_true_boxes_of_aerial_images_score_fully(data, side):
    assert fed_back({"path": data / "dota", "task": "boxes", "size": 64, "slices": side})["map"] > 0.99


@pytest.mark.parametrize(("side", "oriented"), [(270, False), (600, True)])
def test_the_true_answers_on_aerial_images_score_fully(data, side, oriented):
    entry = {"path": data / "dota", "task": "detection", "oriented": oriented, "slices": side}
    assert fed_back(entry, codec={"name": "plain", "decimals": 4})["map"] > 0.99


@pytest.mark.parametrize("seed", range(6))
def test_each_object_of_a_random_scene_is_found_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, side = rng.integers(60, 500, 2), int(rng.integers(32, 130))
    sides = np.minimum(np.exp(rng.uniform(1, 6, (60, 2))), size)
    starts = rng.random((60, 2)) * (size - sides)
    scene = [(f"c{at % 3}", box) for at, box in enumerate(np.hstack([starts, starts + sides]).tolist())]
    entry = {**coco(tmp_path, {1: scene, 2: []}, size=tuple(size)), "task": "boxes", "size": 32, "slices": side}
    assert fed_back(entry)["map"] == pytest.approx(1)


def test_noisy_boxes_are_merged_and_a_miss_counts_on_the_whole_image(tmp_path):
    grid = [("cat", [x, y, x + 18, y + 18]) for x in range(3, 280, 23) for y in range(2, 180, 21)]
    entry = {**coco(tmp_path, {1: grid}, size=(300, 200)), "task": "boxes", "size": 100, "slices": 100}
    data, noise = module(val={"e": entry}), torch.Generator().manual_seed(0)
    everything, one_window = data.metrics("e", "val"), data.metrics("e", "val")
    for batch in data.val_dataloader()[0]:
        boxes = [own + 2 * torch.rand(own.shape, generator=noise) - 1 for own in batch.boxes]
        said = batch.predictions(boxes, batch.labels, [torch.rand(len(own), generator=noise) for own in boxes])
        everything.update(said, batch.targets)
        kept = [len(own) * (target.key == "e/1#w2") for own, target in zip(boxes, batch.targets, strict=True)]
        few = ([own[:n] for own, n in zip(part, kept, strict=True)] for part in (boxes, batch.labels))
        one_window.update(batch.predictions(*few), batch.targets)
    assert everything.compute()["map_50"] == pytest.approx(1)
    assert one_window.compute()["map_50"] == pytest.approx(16 / len(grid), abs=0.02)


@pytest.mark.parametrize("rotated", [False, True])
def test_a_window_shows_its_boxes_under_augmentation_and_the_image_is_decoded_once(tmp_path, monkeypatch, rotated):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[70:110, 120:170, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6 if rotated else 1
    Image.fromarray(np.rot90(pixels, int(rotated))).save(tmp_path / "instances1.png", exif=exif)
    entry = {**coco(tmp_path, {1: [("cat", [120, 70, 170, 110])]}), "task": "boxes", "size": 90, "slices": 128}
    decoded, decode = [], rendering.decode
    monkeypatch.setattr(rendering, "decode", lambda *given: decoded.append(given) or decode(*given))
    for batch in batches(module(train={"e": {**entry, "augment": True}}, batch_size=1), 30):
        shapes = [*batch.boxes[0].tolist(), *batch.ignored[0].tolist()]
        assert shapes == [pytest.approx(box, abs=1.5) for box in filter(None, [painted(batch.pixels[0])])]
    assert len(decoded) == 1


def test_a_sliver_is_neither_an_object_nor_background(tmp_path):
    scene = {1: [("cat", [5, 5, 20, 20]), ("cat", [97, 40, 115, 60])]}
    entry = {**coco(tmp_path, scene, size=(175, 100)), "slices": 100}
    found = batches(module(train={"e": {**entry, "task": "boxes", "size": 100}}, batch_size=1), 2)
    left = next(batch for batch in found if batch.keys == [["e/1#w2"]])
    assert (left.boxes[0].tolist(), left.ignored[0].tolist()) == ([[5, 5, 20, 20]], [[97, 40, 100, 60]])
    data = module(train={"e": {**entry, "task": "detection", "named": 0}}, batch_size=2)
    taught = {key: text for key, _, text in answers(data, batches(data, 1))}
    assert taught["e/1#w2"] == "cat [0.050,0.050,0.200,0.200"
    assert taught["e/1#w3"].startswith("cat [0.220,0.400,0.400,0.600]<")


def test_only_shots_are_taught_and_hidden_objects_stay_black(tmp_path):
    scene = [("cat", [x, 10, x + 12, 22]) for x in range(5, 380, 40)] + [("dog", [200, 40, 212, 52])]
    entry = {**coco(tmp_path, {1: scene}, size=(400, 64)), "task": "boxes", "size": 64, "slices": 64}

    def epoch(**fewshot):
        data = module(train={"e": entry}, batch_size=1, fewshot={"novel": ["cat"], **fewshot})
        return batches(data, len(data.pipeline.datasets["train"]["e"]))

    shown = set()
    for batch in epoch(phase="novel", k_shot=1, unit="instance"):
        (said,) = batch.predictions(batch.boxes, batch.labels)
        shown |= {round(item.box[0]) // 40 for item in said.objects}
        assert said.objects or not batch.ignored[0].numel() or batch.targets[0].window.box[0] > 130
    assert len(shown) == 1
    for batch in epoch(phase="base", novel_in_base="black_out"):
        left = int(batch.targets[0].window.box[0])
        is_black = (batch.pixels[0, :, 10:22] == 0).all(dim=0).all(dim=0).tolist()
        assert is_black == [(left + x - 5) % 40 < 12 for x in range(64)]


def test_images_are_chosen_whole_and_a_small_one_is_not_cut(tmp_path):
    entry = {**coco(tmp_path, SCENES, **WIDE), "task": "boxes", "size": 32, "holdout": 1, "limit": 2}

    def keys(**more):
        datasets = module(train={"e": entry | more}).pipeline.datasets
        return [[own.key(at) for at in range(len(own))] for own in (datasets["train"]["e"], datasets["val"]["e"])]

    whole, sliced = keys(), keys(slices=64)
    assert keys(slices=160) == whole
    assert [sorted({key.partition("#")[0] for key in own}) for own in sliced] == whole
    assert {key.partition("#")[0] for key in keys(slices=64, exclude=[sliced[0][1]])[0]} == {whole[0][1]}


def test_a_resume_on_two_ranks_goes_on_and_refuses_another_side(tmp_path):
    entry = {**coco(tmp_path, SCENES, **WIDE), "task": "boxes", "size": 32, "slices": 64, "augment": True}
    data = module(train={"e": entry}, batch_size=2)
    batches(data, 3)
    state, expected = data.state_dict(), batches(data, 4)
    for rank in range(2):
        other = module(train={"e": entry}, batch_size=1)
        other.load_state_dict(state)
        for ours, theirs in zip(islice(other.pipeline.train_loader(1, Process(rank, 2)), 4), expected, strict=True):
            assert keys_of([ours]) == theirs.keys[rank]
            assert torch.equal(ours.boxes[0], theirs.boxes[rank])
    changed = module(train={"e": {**entry, "slices": 65}}, batch_size=2)
    changed.load_state_dict(state)
    with pytest.raises(ConfigError, match=r"slices of train\.e was 64 and is now 65"):
        changed.train_dataloader()


def test_the_longest_answer_is_that_of_the_fullest_window(tmp_path):
    corner = [("cat", [x, y, x + 4, y + 4]) for x in range(362, 396, 6) for y in range(362, 396, 6)]
    data = module(val={"e": {**coco(tmp_path, {1: corner}, size=(400, 400)), "slices": 64}})
    assert data.pipeline.generation_options("e", "val")["max_new_tokens"] > 8 * len(corner)


def test_a_window_without_a_known_answer_is_still_read_as_oriented(tmp_path):
    data = module(predict={"e": {**coco(tmp_path, SCENES, **WIDE), "oriented": True, "slices": 64}})
    targets = [target for batch in data.predict_dataloader()[0] for target in batch.targets]
    assert {(bool(target.answers), target.oriented) for target in targets} == {(False, True), (True, True)}


@pytest.mark.parametrize("task", ["rec", "fewshot_detection", "layout"])
def test_other_tasks_are_refused(tmp_path, task):
    with pytest.raises(ConfigError, match="`slices` is for the tasks boxes and detection"):
        module(train={"e": {**coco(tmp_path, SCENES, **WIDE), "task": task, "slices": 64}})


def test_evaluation_takes_the_slices_of_training_unless_it_says(tmp_path):
    cells, others = (
        {**coco(tmp_path / name, SCENES, name, **WIDE), "task": "boxes", "size": 32} for name in ("cells", "others")
    )
    val = {"same": others, "own": others | {"slices": 96}, "whole": others | {"slices": 0}}

    def windows(data):
        return {name: len(dataset) // len(SCENES) for name, dataset in data.pipeline.datasets["val"].items()}

    trained, later = module(train={"e": cells | {"slices": 64}}, val=val), module(val=val)
    assert windows(later) == {"same": 1, "own": 3, "whole": 1}
    later.load_state_dict(trained.state_dict() | {"stream": None})
    assert windows(trained) == windows(later) == {"same": 7, "own": 3, "whole": 1}
    with pytest.raises(ConfigError, match=r"val.same: set its `slices`, as training has several: \[0, 64\]"):
        module(train={"e": cells | {"slices": 64}, "f": cells}, val=val)


def said(line):
    return line["prediction"], line.get("boxes")


@pytest.mark.parametrize("is_detector", [True, False])
def test_a_run_writes_a_line_for_each_image_and_is_reviewed(tmp_path, is_detector):
    run, scenes = tmp_path / "run", {key: SCENES[key] for key in range(2)}
    cells, others = (coco(tmp_path / name, scenes, name, **WIDE)["path"] for name in ("cells", "others"))
    model = ["data.max_new_tokens=4"]
    if is_detector:
        model = ["model=detector", f"model.name={save_detector('detr', tmp_path / 'detr')}", "model.size=64"]
    settings = [cells, f"data.val={others}", *model, "data.slices=96", "data.steps_per_epoch=1", "threads=1"]
    assert train(run, *settings, "trainer.max_steps=1")["val/others/samples"] == 2
    assert [line["key"] for line in jsonl(run / "predictions/val/others.jsonl")] == ["others/0", "others/1"]
    for mode in ("test", "predict"):
        given = [f"mode={mode}", f"ckpt={run}/checkpoints/last.ckpt", f"data.{mode}={others}"]
        train(tmp_path / mode, *given, *([] if is_detector else [*model, "data.task=detection"]))
        again = jsonl(tmp_path / mode / "predictions/others.jsonl")
        assert list(map(said, again)) == list(map(said, jsonl(run / "predictions/val/others.jsonl")))
    with pytest.warns(LitMMWarning, match="the run trained on windows"):
        command("export", run / "checkpoints/last.ckpt", tmp_path / "export")
    truth = json.loads((tmp_path / "test/predictions/others.coco_truth.json").read_text())
    assert [image["id"] for image in truth["images"]] == [0, 1]
    assert [(item["bbox"], item["iscrowd"]) for item in truth["annotations"][:2]] == [
        ([4, 4, 10, 8], 0),
        ([20, 30, 120, 60], 0),
    ]
    for entry in ("val.others", "train.cells"):
        command("review", run, "--entry", entry, "--json", tmp_path / "review.json")
        assert "1#w2" in (tmp_path / "review.json").read_text()
    command("preview", *settings, f"out={tmp_path}/preview.html", "steps=1")
    assert "#w" in (tmp_path / "preview.html").read_text()


def scored_on_a_rank(rank, entry, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(fed_back(entry, batch_size=1)))


@pytest.mark.slow
def test_windows_on_two_ranks_are_merged(tmp_path):
    entry = {**coco(tmp_path, SCENES, **WIDE), "task": "boxes", "size": 32, "slices": 64}
    torch.multiprocessing.start_processes(scored_on_a_rank, (entry, tmp_path), 2, start_method="fork")
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text())["map"] == pytest.approx(1)

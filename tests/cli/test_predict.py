import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import openpyxl
import pytest
import yaml
from lightning import Callback
from PIL import Image
from pycocotools.coco import COCO

from lit_mm.errors import LitMMWarning
from tests.support import coco, command, dump, jsonl, picture, refusal, train, warm_python, write_json
from tests.tasks.test_absence import partly_labelled
from tests.training.detectors import CLASSES, save_detector
from tests.warm import warm_starts

pytestmark = pytest.mark.slow

QUIET = "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "data.num_workers=0"
BILL = {"total": "007", "key": "=1+1", "items": [{"n": 2.5}]}
SCENES = {key: [("cat", [4 + key, 4, 30, 24]), ("red dog", [32, 10 + key, 60, 44])] for key in range(4)}
FATE = f"+callbacks.fate._target_={__name__}.Fate"


class Fate(Callback):
    """Notes each sample that reaches the model, and sends the signal that the environment names."""

    def on_predict_batch_start(self, trainer, module, batch, number, *_):
        if os.environ.get("STOP_AT") == str(number):
            signal.raise_signal(int(os.environ["STOP_BY"]))
        with open(os.environ["SEEN"], "a") as file:
            file.writelines(f"{target.key}\n" for target in batch.targets)

    on_test_batch_start = on_predict_batch_start


@pytest.fixture
def seen(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SEEN", str(file := tmp_path_factory.mktemp("seen") / "keys"))
    return lambda: file.read_text().split()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "photos"
    for number in range(11):
        picture(folder / f"{number:02}.jpg", (64, 48 + number), seed=100 + number)
    return folder


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A run that has learnt one bill by heart."""
    folder = tmp_path_factory.mktemp("reader")
    for number in range(2):
        picture(folder / f"bills/img/{number}.png", seed=number)
        write_json(folder / f"bills/key/{number}.json", BILL)
    steps = "trainer.max_steps=70", "data.steps_per_epoch=70", "data.batch_size=2", "model.lr=6e-3"
    train(folder / "run", folder / "bills", "data.task=extract", "data.prompt=Fields?", "data.max_tiles=1", *steps)
    return folder / "run"


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    model = "model=detector", f"model.name={save_detector('detr', folder / 'base')}", "threads=1"
    train(folder / "run", coco(folder / "cells", SCENES)["path"], *model, "trainer.max_steps=1", "data.batch_size=2")
    return folder


def predict(model, path, out, *more):
    return command("predict", model, path, "--out", out, *QUIET, *more)


def test_an_extraction_model_fills_a_workbook_from_a_pdf_with_cells_of_text(reader, tmp_path):
    Image.open(picture(tmp_path / "page.png")).save(tmp_path / "bill.pdf")
    predict(reader, tmp_path / "bill.pdf", tmp_path / "bills.xlsx")
    header, row = openpyxl.load_workbook(tmp_path / "bills.xlsx").active.rows
    cells = {name.value: cell for name, cell in zip(header, row, strict=True)}
    assert cells["prompt"].value == "Fields?" and json.loads(cells["prediction"].value) == BILL
    for name, value in {"total": "007", "key (field)": "=1+1", "items.1.n": "2.5"}.items():
        assert (cells[name].value, cells[name].data_type) == (value, "s")
        assert cells["confidence"].value <= cells[f"{name} confidence"].value <= 1
    assert sorted(os.listdir(tmp_path)) == ["bill.pdf", "bills.xlsx", "page.png"]


def test_a_csv_file_holds_no_formula_and_names_a_bad_image(reader, tmp_path):
    picture(tmp_path / "new/a.png")
    (tmp_path / "new/b.png").write_text("no image")
    with pytest.warns(LitMMWarning, match="1 more could not be read"):
        predict(reader / "checkpoints/last.ckpt", tmp_path / "new", tmp_path / "bills.csv")
    good, bad = csv.DictReader((tmp_path / "bills.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (good["key"], good["total"], good["key (field)"], good["error"]) == ("new/a", "007", "'=1+1", "")
    assert bad["key"] == "new/b" and "b.png" in bad["error"]


@pytest.mark.parametrize("generation", ["{}", "{num_beams:2}"])
def test_answers_are_held_to_a_schema_that_the_model_has_not_learnt(reader, photos, tmp_path, generation):
    fields = {"paid": {"type": "boolean"}, "unit": {"enum": ["kg", "m"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    flags = "--schema", write_json(tmp_path / "schema.json", schema), f"data.generation={generation}", "data.limit=2"
    predict(reader, photos, tmp_path / "held.jsonl", *flags)
    answers = [json.loads(line["prediction"]) for line in jsonl(tmp_path / "held.jsonl")]
    assert len(answers) == 2
    assert all(list(one) == ["paid", "unit"] and one["paid"] in (True, False) for one in answers)
    assert {one["unit"] for one in answers} <= {"kg", "m"}


def test_answers_that_were_held_to_another_schema_are_not_kept(reader, photos, tmp_path, seen, monkeypatch):
    def schema_of(unit):
        fields = {"properties": {"unit": {"const": unit}}, "required": ["unit"], "additionalProperties": False}
        return "--schema", write_json(tmp_path / "schema.json", {"type": "object", **fields})

    words = reader, photos, tmp_path / "held.jsonl", FATE, "data.limit=3", "data.eval_batch_size=1"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("STOP_AT", "2")
        patch.setenv("STOP_BY", str(int(signal.SIGINT)))
        predict(*words, *schema_of("kg"))
    assert len(seen()) == 2
    predict(*words, *schema_of("m"))
    assert [json.loads(line["prediction"]) for line in jsonl(tmp_path / "held.jsonl")] == 3 * [{"unit": "m"}]


def test_an_image_that_was_replaced_between_two_starts_is_asked_again(reader, tmp_path, seen, monkeypatch):
    images = [picture(tmp_path / f"in/{number}.png", seed=number) for number in range(3)]
    words = reader, tmp_path / "in", tmp_path / "out.jsonl", FATE, "data.eval_batch_size=1", "data.max_new_tokens=1"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("STOP_AT", "2")
        patch.setenv("STOP_BY", str(int(signal.SIGINT)))
        predict(*words)
    first, second = seen()
    picture(images[0], seed=9)
    predict(*words)
    assert seen().count(first) == 2 and seen().count(second) == 1 and len(jsonl(tmp_path / "out.jsonl")) == 3


def test_a_partly_labelled_folder_is_answered_whole_and_says_how_to_reach_other_folders(reader, tmp_path):
    bills = shutil.copytree(reader.parent / "bills", tmp_path / "bills")
    picture(bills / "img/new.png", seed=9)
    picture(bills / "later/newer.png", seed=10)
    with pytest.warns(LitMMWarning) as warnings:
        predict(reader, bills, tmp_path / "some.jsonl", "data.max_new_tokens=1")
    (hint,) = (str(one.message) for one in warnings if "leave out 1 of its images" in str(one.message))
    with pytest.warns(LitMMWarning):
        predict(reader, bills, tmp_path / "all.jsonl", "data.max_new_tokens=1", hint.split()[-1].rstrip("."))
    assert [len(jsonl(tmp_path / name)) for name in ("some.jsonl", "all.jsonl")] == [3, 4]


def test_no_file_is_replaced_and_a_refusal_leaves_nothing(reader, photos, tmp_path, capsys):
    (mine := tmp_path / "mine.csv").write_text("corrected by hand")
    assert "never replaced" in refusal(capsys, "predict", reader, photos, "--out", mine)
    assert "never replaced" in refusal(capsys, "predict", reader, photos, "--out", tmp_path.anchor, "--format=yolo")
    assert "cannot write" in refusal(capsys, "predict", reader, photos, "--out", tmp_path / f"{'x' * 250}.csv")
    labels = "--out", tmp_path / "labels.json"
    assert "add --format" in refusal(capsys, "predict", reader, photos, *labels)
    assert "the task extract gives none" in refusal(capsys, "predict", reader, photos, *labels, "--format=coco", *QUIET)
    assert os.listdir(tmp_path) == ["mine.csv"] and mine.read_text() == "corrected by hand"


def test_a_run_without_a_checkpoint_is_not_taken_for_a_pretrained_model(reader, photos, tmp_path, capsys):
    shutil.copy(reader / "config.yaml", tmp_path)
    assert "has no checkpoints/last.ckpt" in refusal(capsys, "predict", tmp_path, photos, "--out", tmp_path / "a.csv")


def test_a_prediction_that_is_stopped_and_killed_ends_as_an_unbroken_one(reader, photos, tmp_path, seen):
    words = FATE, "data.eval_batch_size=2", "data.max_new_tokens=6", "data.generation={do_sample:true,temperature:3}"
    predict(reader, photos, tmp_path / "unbroken.jsonl", *words)
    line = "-m", "lit_mm", "predict", reader, photos, "--out", tmp_path / "out.jsonl", *QUIET, *words
    for stop_by, stop_at in ((signal.SIGTERM, 1), (signal.SIGKILL, 5)):  # The second start passes 1 batch of a window.
        environment = os.environ | {"STOP_BY": str(int(stop_by)), "STOP_AT": str(stop_at)}
        done = warm_python(*line, check=False, env=environment)
        assert done.returncode and not (tmp_path / "out.jsonl").exists()
        assert stop_by == signal.SIGKILL or "answers so far are kept" in done.stdout
    with open(next(tmp_path.glob(".out*/predictions/.partial/*/*")), "a") as file:
        file.write('1f 10 1 {"order": 10, "tar')
    assert "going on after the 10 answers" in predict(reader, photos, tmp_path / "out.jsonl", *words)
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert len({line["prediction"] for line in jsonl(tmp_path / "out.jsonl")}) > 5
    assert sorted(seen()) == sorted(2 * [f"photos/{number:02}" for number in range(11)])
    assert sorted(os.listdir(tmp_path)) == ["out.jsonl", "unbroken.jsonl"]


@pytest.mark.parametrize("step", ["os.replace", "lit_mm.tools.predict.destination.Destination.clear_up"])
def test_a_kill_while_the_file_is_handed_over_costs_no_answer(reader, photos, tmp_path, seen, monkeypatch, step):
    out, replace = tmp_path / "out.jsonl", os.replace
    words = reader, photos, out, FATE, "data.limit=2", "data.max_new_tokens=2"

    def dying(*paths):
        if paths[1:] not in ((), (out,)):
            return replace(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(step, dying)
        predict(*words)
    predict(*words)
    assert len(jsonl(out)) == len(seen()) == 2 and os.listdir(tmp_path) == ["out.jsonl"]


def test_a_test_goes_on_with_more_ranks_but_not_with_other_weights(reader, tmp_path, seen, monkeypatch):
    bills = shutil.copytree(reader.parent / "bills", tmp_path / "bills")
    for number in range(2, 9):
        picture(bills / f"img/{number}.png", seed=number)
        write_json(bills / f"key/{number}.json", {"total": str(number)})
    words = bills, "mode=test", "data.task=extract", "data.max_new_tokens=8", "data.eval_batch_size=1", FATE
    trained = f"ckpt={reader}/checkpoints/last.ckpt"
    unbroken = train(tmp_path / "unbroken", *words, trained)
    for name, weights in (("run", trained), ("other", "seed=1")):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setenv("STOP_AT", "5")
            patch.setenv("STOP_BY", str(int(signal.SIGINT)))
            train(tmp_path / name, *words, weights)
    shutil.copytree(tmp_path / "other/predictions", tmp_path / "run/predictions", dirs_exist_ok=True)
    before = len(seen())
    with warm_starts():
        assert train(tmp_path / "run", *words, trained, "trainer=ddp", "trainer.devices=2") == pytest.approx(unbroken)
    assert len(seen()) - before == 4
    assert jsonl(tmp_path / "run/predictions/bills.jsonl") == jsonl(tmp_path / "unbroken/predictions/bills.jsonl")


def test_labels_read_back_as_the_same_boxes_with_the_least_sure_image_first(detector, photos, tmp_path):
    new = shutil.copytree(photos, tmp_path / "new", ignore=shutil.ignore_patterns("0[3-9]*"))
    (new / "sub dir").mkdir()
    (exif := Image.Exif())[274] = 6
    Image.open(new / "00.jpg").save(new / "sub dir/turned.jpg", exif=exif)
    outs = {"jsonl": "boxes.jsonl", "coco": "coco.json", "yolo": "yolo", "label_studio": "tasks.json"}
    for format, name in outs.items():
        predict(detector / "run", new, tmp_path / name, "--format", format, "--min-confidence=0.2")
    lines = sorted(jsonl(tmp_path / "boxes.jsonl"), key=lambda line: line["confidence"])
    assert len(lines) == 5 and all(line["boxes"] for line in lines)
    names = [[box["category"] for box in line["boxes"]] for line in lines]
    corners = [value for line in lines for box in line["boxes"] for value in box["box"]]
    for name in ("coco.json", "yolo", "tasks.json"):
        samples = dump(tmp_path / name)
        assert [[item["category"] for item in sample["objects"]] for sample in samples] == names
        read = [value for sample in samples for item in sample["objects"] for value in item["box"]]
        assert read == pytest.approx(corners, abs=1e-3)
    theirs = COCO(tmp_path / "coco.json")
    assert [str(tmp_path / image["file_name"]) for image in theirs.imgs.values()] == [line["image"] for line in lines]
    boxes = [item["bbox"] for item in theirs.anns.values()]
    assert [value for x, y, w, h in boxes for value in (x, y, x + w, y + h)] == pytest.approx(corners)
    assert {number: one["name"] for number, one in theirs.cats.items()} == {1: "cat", 2: "red dog"}
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == {0: "cat", 1: "red dog"}


def test_a_detector_labels_the_images_that_an_export_leaves_out(detector, tmp_path):
    cells = shutil.copytree(detector / "cells", tmp_path / "cells")
    new = picture(cells / "0.png", seed=9)  # Its name is the id of another image.
    Image.open(new).save(cells / "guide.pdf")
    picture(cells / "instances0_mask.png")
    with pytest.warns(LitMMWarning, match="guide.pdf|leave out 2"):
        predict(detector / "run", cells, tmp_path / "all.jsonl")
    listed = [f"cells/{key}" for key in SCENES]
    assert [line["key"] for line in jsonl(tmp_path / "all.jsonl")] == [*listed, "cells/0.png"]
    assert jsonl(tmp_path / "all.jsonl")[-1]["image"] == str(new)
    with pytest.warns(LitMMWarning):
        predict(detector / "run", cells, tmp_path / "listed.jsonl", "data.unlabelled=skip")
    assert [line["key"] for line in jsonl(tmp_path / "listed.jsonl")] == listed


def test_pdfs_are_added_where_the_records_name_some(reader, tmp_path):
    page = Image.open(picture(tmp_path / "page.png"))
    write_json(tmp_path / "in/bills.jsonl", [{"image": "a.pdf", "caption": "A bill."}])
    for name in "ab":
        page.save(tmp_path / f"in/{name}.pdf")
    predict(reader, tmp_path / "in", tmp_path / "out.jsonl", "data.max_new_tokens=1")
    lines = jsonl(tmp_path / "out.jsonl")
    assert len(lines) == 2 and lines[1]["key"] == "in/b.pdf"


def test_a_language_model_answers_for_images_without_a_label_file(reader, tmp_path):
    predict(reader, partly_labelled(tmp_path / "in", "voc", 1, 5), tmp_path / "out.jsonl", "data.max_new_tokens=1")
    assert len(jsonl(tmp_path / "out.jsonl")) == 5


def test_a_detector_does_not_pass_off_a_first_page_as_the_document(detector, tmp_path):
    page = Image.open(picture(tmp_path / "new/a.png"))
    page.save(tmp_path / "new/b.tif", save_all=True, append_images=[page.rotate(180)])
    with pytest.warns(LitMMWarning, match="1 more could not be read"):
        predict(detector / "run", tmp_path / "new", tmp_path / "boxes.jsonl")
    image, document = jsonl(tmp_path / "boxes.jsonl")
    assert "error" not in image and "has several" in document["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such a name.")
def test_label_studio_tasks_find_an_image_whose_name_is_not_utf_8(detector, tmp_path):
    image = picture(tmp_path / "new" / os.fsdecode(b"caf\xe9.jpg"))
    predict(detector / "run", image.parent, tmp_path / "tasks.json", "--format=label_studio")
    assert dump(tmp_path / "tasks.json")[0]["images"][0]["path"] == str(image)


@pytest.mark.parametrize("name", ["dog", "Dog"])
def test_a_published_detector_is_known_by_its_name_and_keeps_its_numbers(detector, photos, tmp_path, name):
    words = "--format=coco", "--min-confidence=0", f"data.categories=[{name}]", "data.limit=1"
    predict(detector / "base", photos, tmp_path / "dogs.json", *words)
    assert {item["category_id"] for item in COCO(tmp_path / "dogs.json").anns.values()} == {CLASSES.index("dog") + 1}


def test_mode_predict_asks_for_the_checkpoints_categories_in_any_folder(photos, tmp_path, capsys):
    cells = coco(tmp_path / "cells", SCENES)["path"]
    ocr = f"+data.train.text.path={picture(tmp_path / 'text/a.png').parent}", "+data.train.text.task=ocr"
    (tmp_path / "text/a.txt").write_text("hello")
    train(tmp_path / "run", cells, *ocr, "data.train.instances.max_tiles=1", "trainer.max_steps=1", "data.batch_size=2")
    words = f"ckpt={tmp_path}/run/checkpoints/last.ckpt", "mode=predict", "data.max_new_tokens=2", "data.limit=1"
    assert "data.task=detection or ocr" in refusal(capsys, "train", photos, *words, f"run_dir={tmp_path}/unsaid")
    for folder in (photos, Path(coco(tmp_path / "others", {1: [("bird", [0, 0, 9, 9])]})["path"])):
        train(run := tmp_path / f"on_{folder.stem}", folder, *words, "data.task=detection")
        assert "cat, red dog" in jsonl(run / f"predictions/{folder.stem}.jsonl")[0]["prompt"]
        assert yaml.safe_load((run / "config.yaml").read_text())["data"]["predict"][folder.stem]["max_tiles"] == 1
        truth = json.loads((run / f"predictions/{folder.stem}.coco_truth.json").read_text())
        assert [(one["id"], one["name"]) for one in truth["categories"]] == [(1, "cat"), (2, "red dog")]

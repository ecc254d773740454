import json
import shutil

import pytest
from PIL import Image

from lit_mm.tools.review.curves import curves
from tests.support import chat, command, picture, train, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")


def faults(folder, *arguments):
    try:
        command("check", *arguments, "--json", folder / "faults.json")
        code = 0
    except SystemExit as stop:
        code = stop.code
    found = json.loads((folder / "faults.json").read_text())["faults"]
    assert code == bool(found)
    return found


@pytest.mark.slow
def test_each_planted_fault_is_found_and_nothing_else(data, tmp_path):
    root = tmp_path / "bccd"
    shutil.copytree(data / "bccd", root, copy_function=shutil.copyfile)
    for folder in (root, *root.rglob("*")):
        folder.chmod(0o755)
    names, tested = ((root / f"ImageSets/Main/{split}.txt").read_text().split() for split in ("train", "test"))
    images, notes = (
        [root / f"JPEGImages/{name}.jpg" for name in names],
        [root / f"Annotations/{name}.xml" for name in names],
    )
    images[0].unlink()
    images[1].write_bytes(images[1].read_bytes()[:9000])
    Image.open(images[2]).resize((320, 240)).save(images[2])
    notes[3].write_text(notes[3].read_text().replace("<xmax>", "<xmax>9", 1))
    notes[4].write_text(notes[4].read_text().replace("<ymin>", "<ymin>x", 1))
    shutil.copyfile(root / f"JPEGImages/{tested[0]}.jpg", images[5])
    chats = write_json(
        tmp_path / "c.json",
        [chat("Q", " ", id="blank"), chat("Q", "z" * 3000, id="long"), chat("<image>", "A", id="odd"), chat("Q", "A")],
    )
    entries = [
        f"+data.{split}.b.{key}={value}"
        for split in ("train", "test")
        for key, value in (("path", root), ("split", split))
    ]
    found = faults(tmp_path, "data=custom", *entries, f"+data.train.c.path={chats}")
    assert len(found.pop("box of no area")) == 1
    kinds = [
        "missing image",
        "broken image",
        "wrong size",
        "box outside the image",
        "unreadable record",
        "train/test overlap",
    ]
    expected = {
        **dict(zip(kinds, names, strict=False)),
        "empty answer": "c/blank",
        "too long": "c/long",
        "bad sample": "c/odd",
    }
    assert {kind: [expected.get(kind, "?") in str(item) for item in items] for kind, items in found.items()} == {
        kind: [True] for kind in expected
    }


@pytest.mark.slow
def test_the_public_datasets_show_only_their_real_faults_and_train(data, tmp_path):
    paths = ["bccd", "dota", "sroie", "llamafactory", "exif-orientation", "pngsuite"]
    paths += [
        f"coco/annotations/{kind}_{split}2017.json" for kind in ("captions", "instances") for split in ("train", "val")
    ]
    radiology = (
        f"+data.train.r.path={data / 'vqa-rad/trainset.json'}",
        f"+data.test.r.path={data / 'vqa-rad/testset.json'}",
        "+data.train.r.limit=400",
    )
    found = faults(tmp_path, *(data / path for path in paths), *radiology, "data.max_length=30000")
    trained = dict(zip("abcdefghi", [*paths[:4], *paths[6:], "vqa-rad/trainset.json"], strict=True))
    entries = [f"+data.train.{name}={{path:'{data / path}',weight:1}}" for name, path in trained.items()]
    train(
        tmp_path / "run",
        "data=custom",
        *entries,
        "trainer.max_steps=1",
        "data.truncate=true",
        "data.batch_size=9",
        "data.group_by_length=false",
    )
    losses = {curve.name: curve.values for curve in curves(tmp_path / "run")}
    assert all(min(losses[f"train/{name}/loss"]) > 0 for name in trained)
    counts = {kind: len(items) for kind, items in found.items()}
    print(counts, {kind: items[:9] for kind, items in found.items()})
    assert counts.pop("train/test overlap") > 100 and counts == {"box of no area": 2}


@pytest.mark.parametrize(("names", "has_labels"), [(["a.png", "b.png"], False), (["cat/a.png", "dog/b.png"], True)])
def test_photos_without_labels_are_said_to_be_of_no_use_for_training(names, has_labels, tmp_path):
    for number, name in enumerate(names):
        picture(tmp_path / "photos" / name, (40, 32), number)
    assert faults(tmp_path, tmp_path / "photos") == {}
    warnings = json.loads((tmp_path / "faults.json").read_text())["warnings"]
    assert any("no labels were found" in warning for warning in warnings) != has_labels


def test_a_predict_entry_is_not_told_that_it_lacks_labels(tmp_path):
    picture(tmp_path / "photos/a.png", (40, 32), 0)
    assert faults(tmp_path, f"data.predict.b.path={tmp_path / 'photos'}") == {}
    assert json.loads((tmp_path / "faults.json").read_text())["warnings"] == []


def test_a_file_whose_records_all_fail_shows_their_own_problems(tmp_path, capsys):
    path = write_json(tmp_path / "c.json", [{"image": ["a.png", "b.png"], "caption": text} for text in ("A.", "B.")])
    found = faults(tmp_path, path)
    assert list(found) == ["unreadable record"]
    assert ["a caption needs one image" in str(item) for item in found["unreadable record"]] == [True, True]
    assert "no labels" not in capsys.readouterr().out

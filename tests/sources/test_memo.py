"""A second set-up reads nothing, and yet gives and says what a first one would."""

import os
import random
import re
import shutil
import warnings
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import fsspec
import pytest

from lit_mm.errors import LitMMError
from lit_mm.samples import Sample
from lit_mm.sources import opening, storage
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.source import Reader, Source
from tests.sources.examples import IMAGE, Example, encoded
from tests.support import picture


def voc(name):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox>"
    return f"<annotation><object><name>{name}</name>{box}</object></annotation>"


ROW, OTHER_ROW = "0 0.5 0.5 0.2 0.2\n", "1 0.4 0.5 0.2 0.2\n"
YOLO = {"images/a.png": IMAGE, "images/b.png": IMAGE, "labels/a.txt": ROW}
VOC = {"JPEGImages/a.png": IMAGE, "JPEGImages/b.png": IMAGE, "Annotations/a.xml": voc("cat")}
SHARD = {"1.png": b"pixels", "1.txt": "A cat."}
SCENES = {
    "yolo": (
        {"path": "."},
        {**YOLO, "data.yaml": "train: images\nnames: [cat, dog]\nfps: 3\n"},
        {"data.yaml": "train: images\nnames: [cow, pig]\n", "labels/b.txt": OTHER_ROW, "images/a.txt": OTHER_ROW},
    ),
    "yolo with files outside its folder": (
        {"path": "set/data.yaml"},
        {**YOLO, "set/data.yaml": "train: ../list.txt\nnames: [cat, dog]\n", "list.txt": "images/a.png\n"},
        {"list.txt": "images/b.png\n", "labels/b.txt": OTHER_ROW, "labels/a.txt": OTHER_ROW},
    ),
    "yolo with its names above it": (
        {"path": "set", "encoding": "cp1252"},
        {"set/a.png": IMAGE, "set/a.txt": ROW, "classes.txt": "café\ndog\n".encode("cp1252")},
        {"classes.txt": "cow\npig\n", "set/obj.names": "ant\nbee\n", "set/a.txt": "A caption now."},
    ),
    "voc": (
        {"path": "Annotations", "split": "train"},
        {**VOC, "Annotations/b.xml": voc("dog"), "ImageSets/train.txt": "a\n"},
        {"ImageSets/train.txt": "b\n", "ImageSets/Main/train.txt": "a\nb\n", "Annotations/a.xml": voc("cow")},
    ),
    "captions apart from their images": (
        {"path": "texts", "images": "photos", "encoding": "cp1252"},
        {"photos/a.png": IMAGE, "photos/b.png": IMAGE, "texts/a.txt": "A cat.", "texts/b.txt": b"Caf\xe9."},
        {"texts/a.txt": "A dog.", "texts/notes.csv": "frame,speed\n1,2\n"},
    ),
    "a table of boxes in fractions": (
        {"path": "boxes.csv", "box_format": "xyxy_normalised"},
        {"a.png": IMAGE, "boxes.csv": "image,label,xmin,ymin,xmax,ymax\na.png,cat,0.1,0.1,0.5,0.5\n"},
        {"boxes.csv": "image,label,xmin,ymin,xmax,ymax\na.png,dog,0.1,0.1,0.5,0.5\n"},
    ),
    "shards": (
        {"path": "*.tar"},
        {"0.tar": SHARD, "1.tar": {"2.png": b"pixels", "2.txt": "A dog."}},
        {"0.tar": {**SHARD, "1.txt": "A cow."}, "2.tar": {"3.png": b"pixels", "3.txt": "A pig."}},
    ),
}
"""The options of `Source`, the files, and files that may be written later."""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()  # Else its arrival changes a folder that a set-up may have listed.
    return tmp_path / "cache"


def laid_out(scene, folder):
    options, files, _ = SCENES[scene]
    Example("", files).write(folder)
    return options | {key: str(folder / options[key]) for key in ("path", "images") if key in options}


def set_up(options, *choice):
    """All that a user gets and is told."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            source = Source(**options)
            format, _, index = opening.open_source(source, *choice)
            opening.vouch_for(source, index)
            result = format, list(index), index.summary.fingerprint
        except LitMMError as error:
            result = str(error)
    return result, [str(warning.message) for warning in told]


def cold(options, *choice):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_MM_CACHE", empty := os.environ["LIT_MM_CACHE"] + "_empty")
        result = set_up(options, *choice)
    shutil.rmtree(empty, ignore_errors=True)
    return result


def remembered(options, *choice):
    """As `set_up`, but it fails if the format or the files are looked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(opening, "_open_anew")
        return set_up(options, *choice)


def change(folder, scene, rng):
    _, first, later = SCENES[scene]
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    kind = rng.choice(["write"] * 4 + ["restore"] * 2 + ["resize", "add", "remove", "rename", "touch"] * bool(files))
    if kind in ("write", "restore"):
        name = rng.choice(list(later))
        Example("", {name: later[name]} if kind == "write" else first).write(folder)
        return kind, name
    file = rng.choice([file for file in files if kind != "resize" or file.suffix == ".png"] or files)
    if kind == "resize" and file.suffix == ".png":
        picture(file, (rng.randint(20, 99), 30))
    elif kind == "add":
        shutil.copy(file, file.with_name(f"{file.stem}1{rng.choice([file.suffix, '.ann'])}"))
    elif kind == "remove":
        file.unlink()
    elif kind == "rename":
        file.rename(file.with_suffix(".jpg") if file.suffix == ".png" else file.with_stem(file.stem + "2"))
    else:
        file.touch()
    return kind, file


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_after_random_changes_a_warm_set_up_equals_a_cold_one(tmp_path, scene, seed=0, steps=10):
    options, rng = laid_out(scene, tmp_path / "data"), random.Random(f"{scene} {seed}")
    first = set_up(options)
    assert not isinstance(first[0], str) and remembered(options) == first
    results, changes = [first], []
    for _ in range(steps):
        changes.append(change(tmp_path / "data", scene, rng))
        results.append(set_up(options))
        assert results[-1] == cold(options), changes
    assert any(result != first for result in results)


def test_a_warm_set_up_repeats_the_warnings_about_links_and_unused_files(tmp_path):
    options = laid_out("captions apart from their images", tmp_path)
    (tmp_path / "texts/notes.ann").write_text("x")
    (tmp_path / "photos/more").mkdir()
    (tmp_path / "photos/again").symlink_to("more")
    first = set_up(options)
    assert remembered(options) == first == set_up(options, "captions")
    assert re.search("several names.*not used: the files notes.ann", " ".join(first[1]))


@pytest.mark.parametrize("scene, name", [("a table of boxes in fractions", "a.png"), ("yolo", "images/a.png")])
def test_boxes_follow_an_image_that_was_written_over_in_another_size(tmp_path, scene, name):
    options = laid_out(scene, tmp_path / "data")
    before = set_up(options)[0][1][0].objects[0].box
    picture(tmp_path / "data" / name, (80, 30))
    assert set_up(options)[0][1][0].objects[0].box[2] == 2 * before[2]


def test_an_image_that_gets_another_ending_is_paired_again(tmp_path):
    options = laid_out("captions apart from their images", tmp_path)
    set_up(options)
    (tmp_path / "photos/a.png").rename(tmp_path / "photos/a.jpg")
    assert set_up(options)[0][1][0].image.name == "a.jpg"


def test_other_settings_get_their_own_answers(tmp_path):
    files = {"a.png": IMAGE, "a.xml": voc("cat"), "train.csv": "image,caption,alt\na.png,A cat.,A dog.\n"}
    options = {"path": str(Example("", files).write(tmp_path / "data"))}
    ways = [
        (options, None, ["objects"]),
        (options, None, ["captions"]),
        (options,),
        (options, "imagefolder"),
        (options | {"ignore": "*.xml"},),
        (options | {"ignore": "*.xml", "columns": {"caption": "alt"}},),
        (options | {"split": "val"}, None, ["captions"]),
        (options | {"box_format": "xywh"}, None, ["objects"]),
    ]
    results = [set_up(*way) for way in ways]
    assert results == [cold(*way) for way in ways] and len(set(map(repr, results))) == len(ways)


class Notes(Reader):
    """It looks at its folder in its own way."""

    def recognise(self, source):
        return sorted(map(str, Path(source.path).parent.glob("*.note")))

    def read(self, source, files):
        return (Sample(captions=(Path(file).read_text(),)) for file in files)


def test_a_format_of_the_users_is_always_asked(tmp_path, monkeypatch):
    options = laid_out("yolo", tmp_path / "data")
    assert set_up(options)[0][0] == "yolo"
    monkeypatch.setitem(FORMATS, "notes", Notes)
    assert set_up(options)[0][0] == "yolo"
    for count in (1, 2):
        (tmp_path / f"{count}.note").write_text("A note.")
        assert "several formats" in set_up(options)[0] and len(set_up(options, Notes)[0][1]) == count


def test_a_change_of_the_files_replaces_the_memo_and_other_code_does_not_use_it(tmp_path, cache, monkeypatch):
    options = laid_out("yolo", tmp_path / "data")
    first = set_up(options)
    (tmp_path / "data/labels/a.txt").touch()
    assert set_up(options) == first == remembered(options) and len(list((cache / "setups").iterdir())) == 1
    monkeypatch.setattr(opening, "readers_hash", lambda: "another release")
    with pytest.raises(NameError):
        remembered(options)


def test_a_damaged_memo_or_a_lost_index_is_made_again(tmp_path, cache):
    options = laid_out("yolo", tmp_path / "data")
    first = set_up(options)
    [file] = (cache / "setups").iterdir()
    whole = file.read_bytes()
    changes = (b'"yolo"', b'"voc"'), (b"[]", b'["x"]'), (b'"stamp"', b"1")
    for damaged in (b"", whole[:200], b"[]", *(whole.replace(*change) for change in changes)):
        file.write_bytes(damaged)
        assert damaged != whole and set_up(options) == first and file.read_bytes() == whole
    shutil.rmtree(cache / "index")
    assert set_up(options) == first


def test_a_cache_that_cannot_take_a_memo_is_harmless(tmp_path, cache):
    (cache / "setups").touch()  # Unlike a folder without permissions, this stops root too.
    options = laid_out("yolo", tmp_path / "data")
    assert set_up(options) == set_up(options) == cold(options)


def test_a_zip_file_is_remembered_until_it_is_replaced(tmp_path):
    options = {"path": str(tmp_path / "data.zip")}
    for caption in ("A cat.", "A small dog."):
        with zipfile.ZipFile(options["path"], "w") as archive:
            archive.writestr("top/a.png", b"pixels")
            archive.writestr("top/a.txt", caption)
        first = set_up(options)
        assert first[0][1][0].captions == (caption,) and remembered(options) == first


def test_remote_images_are_looked_for_at_each_set_up(tmp_path):
    store, options = fsspec.filesystem("memory"), laid_out("captions apart from their images", tmp_path)
    options["images"] = f"memory://{tmp_path.name}"
    for count, name in enumerate("ab", 1):
        store.pipe_file(f"/{tmp_path.name}/{name}.png", b"pixels")
        assert len(set_up(options)[0][1]) == count


def test_ranks_that_set_up_at_once_agree_and_leave_one_whole_memo(tmp_path, cache):
    options = laid_out("voc", tmp_path / "data")
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        results = list(pool.map(set_up, [options] * 8))
    assert results == [remembered(options)] * 8 and len(list((cache / "setups").iterdir())) == 1


def test_shards_are_not_opened_to_tell_their_format(tmp_path, monkeypatch):
    for number in range(2):
        (tmp_path / f"{number}.tar").write_bytes(encoded(".tar", SHARD))
    monkeypatch.delattr(storage, "open_file")
    assert opening.detect(Source(str(tmp_path / "*.tar"))) == "webdataset"

import io
import json
import re
import warnings
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageOps

from lit_mm.errors import ConfigError
from lit_mm.fewshot import copies
from lit_mm.fewshot.config import FewShot
from lit_mm.fewshot.copies import OutOfTime, find_near_copies
from lit_mm.fewshot.likeness import CLOSEST, RADIUS, close_pairs
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.cache import cache_folder
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from tests.support import coco, command, module, picture, shard

BOX = [0, 0, 16, 16]
CHANGES = {
    "quality": lambda image: image,
    "half": lambda image: image.resize((image.width // 2, image.height // 2)),
    "flipped": ImageOps.mirror,
    "all": lambda image: ImageOps.mirror(image.resize((image.width // 2, image.height // 2))),
}


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path_factory.mktemp("cache")))


def pools(*paths):
    indexes = [open_source(Source(str(path)), None)[2] for path in paths]
    return [Pool("e", index, np.arange(len(index))) for index in indexes]


def stems(found):
    return {tuple(str(use).rpartition("/")[2].partition(".")[0] for use in pair) for pair in found.pairs}


def altered(path):
    """The bytes of a smaller, mirrored JPEG."""
    with Image.open(path) as image:
        CHANGES["all"](image).save(content := io.BytesIO(), "JPEG", quality=60)
    return content.getvalue()


def textured(path, seed):
    path.parent.mkdir(exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12), dtype=np.uint8)
    Image.fromarray(coarse).resize((192, 144), Image.Resampling.BICUBIC).convert("RGB").save(path)
    return path


@pytest.fixture
def sides(tmp_path):
    """Folders of training and of test images, in which `copy` is made from `t1`."""
    for number in range(3):
        textured(tmp_path / f"test/t{number}.png", number)
        textured(tmp_path / f"train/own{number}.png", 10 + number)
    (tmp_path / "train/copy.jpg").write_bytes(altered(tmp_path / "test/t1.png"))
    return tmp_path / "train", tmp_path / "test"


@pytest.mark.slow
def test_planted_copies_of_the_coco_images_are_found_with_their_own_originals(data, tmp_path):
    folders = data / "coco/train2017", data / "coco/val2017"
    originals = [path for folder in folders for path in folder.glob("*.jpg")]
    for path in originals:
        with Image.open(path) as image:
            for name, change in CHANGES.items():
                quality = 60 if name in ("quality", "all") else 95
                change(image).save(tmp_path / f"{name}-{path.name}", quality=quality)
    found = stems(find_near_copies(pools(tmp_path), pools(*folders)))
    assert len(originals) == 100 and all(copy.endswith(f"-{original}") for copy, original in found)
    counts = {name: sum(copy.startswith(name) for copy, _ in found) for name in CHANGES}
    assert min(counts.values()) >= 95, counts


@pytest.mark.slow
@pytest.mark.parametrize("folders", [["coco/train2017", "coco/val2017"], ["bccd/JPEGImages"], ["sroie/img"]], ids=str)
def test_each_public_image_is_a_copy_of_itself_and_of_no_other(data, folders):
    """Hashes alone would pair receipts of one shop, and bccd's 37 and 38: one field, photographed at two foci."""
    images = pools(*(data / folder for folder in folders))
    names = {path.stem for folder in folders for path in (data / folder).glob("*.jpg")}
    assert stems(find_near_copies(images, images)) == {(name, name) for name in names}


def test_a_copy_is_found_however_it_is_turned_in_its_pixels_or_by_exif(tmp_path):
    image = Image.open(textured(tmp_path / "test/t.png", 0))
    (tmp_path / "train").mkdir()
    for method in Image.Transpose:
        image.transpose(method).save(tmp_path / f"train/{method.name}.jpg")
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        image.resize((187, 139)).save(tmp_path / f"train/exif{orientation}.jpg", exif=exif)
    assert len(find_near_copies(pools(tmp_path / "train"), pools(tmp_path / "test")).pairs) == 15


def test_drawings_that_differ_in_one_colour_or_one_small_shape_are_no_copies(tmp_path):
    def draw(name, colour="red", dot=False):
        image = Image.open(textured(tmp_path / name, 0))
        ImageDraw.Draw(image).rectangle((20, 20, 60, 60), colour)
        if dot:
            ImageDraw.Draw(image).ellipse((100, 100, 107, 107), "blue")
        image.save(tmp_path / name)

    draw("test/t.png")
    draw("train/same.jpg")
    draw("train/green.png", (0, 130, 0))  # As bright as red, so its hash is the same.
    draw("train/dot.png", dot=True)
    assert stems(find_near_copies(pools(tmp_path / "train"), pools(tmp_path / "test"))) == {("same", "t")}


def test_a_shape_as_bright_as_its_background_is_not_taken_for_blank(tmp_path):
    image = Image.new("RGB", (192, 144), (0, 130, 0))
    ImageDraw.Draw(image).polygon([(20, 30), (150, 10), (70, 120)], "red")
    for name in ("train/copy.jpg", "test/t.png"):
        (tmp_path / name).parent.mkdir()
        image.save(tmp_path / name, quality=95)
    assert stems(find_near_copies(pools(tmp_path / "train"), pools(tmp_path / "test"))) == {("copy", "t")}


def test_blank_and_damaged_images_are_counted_and_pair_with_nothing(sides):
    for folder, level in zip(sides, (255, 254), strict=True):
        Image.new("L", (64, 64), level).save(folder / "blank.png")
        Image.new("L", (1, 1), level).save(folder / "dot.png")
    (sides[0] / "cut.jpg").write_bytes((sides[0] / "copy.jpg").read_bytes()[:900])
    filters = list(warnings.filters)
    found = find_near_copies(*map(pools, sides))
    assert stems(found) == {("copy", "t1")} and warnings.filters == filters
    assert found.passed_over.startswith("4 nearly blank and 1 missing or damaged images were left out")


@pytest.mark.parametrize("store", ["tar", "zip", "parquet", "remote"])
def test_copies_are_found_inside_archives_and_stores(sides, tmp_path, store):
    files, path = {file.name: file.read_bytes() for file in sorted(sides[0].iterdir())}, tmp_path / f"a.{store}"
    if store == "tar":
        shard(path, dict(sorted({**files, **{f"{name[:-4]}.txt": "A." for name in files}}.items())))
    elif store == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif store == "parquet":
        rows = [{"image": {"bytes": content, "path": name}, "caption": "A."} for name, content in files.items()]
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").pipe({f"{path}/{name}": content for name, content in files.items()})
    ((copy, original),) = find_near_copies(pools(path), pools(sides[1])).pairs
    assert copy.row == 0 and str(copy) == str(copy.pool.index[0].image) and str(original).endswith("t1.png")


def test_only_changed_images_are_read_again_and_a_damaged_cache_is_made_anew(sides, monkeypatch):
    find_near_copies(*map(pools, sides))
    (sides[0] / "own0.png").write_bytes(altered(sides[1] / "t2.png"))
    read = []
    for name in ("hashes_of", "is_same_picture"):
        real = getattr(copies, name)
        monkeypatch.setattr(copies, name, lambda image, *rest, real=real: read.append(image.path) or real(image, *rest))
    expected = {("copy", "t1"), ("own0", "t2")}
    assert stems(find_near_copies(*map(pools, sides))) == expected and read == [str(sides[0] / "own0.png")] * 2
    for file in cache_folder("copies").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert stems(find_near_copies(*map(pools, sides))) == expected and len(read) == 2 + 7 + 2


def test_a_search_that_runs_out_of_time_goes_on_where_it_stopped(sides, monkeypatch):
    read, real = [], copies.hashes_of
    monkeypatch.setattr(copies, "hashes_of", lambda image, turns: read.append(image) or real(image, turns))
    monkeypatch.setattr(copies, "time", type("Clock", (), {"monotonic": lambda: len(read)}))
    with pytest.raises(OutOfTime):
        find_near_copies(*map(pools, sides), seconds=2)
    assert len(read) == 3
    assert stems(find_near_copies(*map(pools, sides))) == {("copy", "t1")} and len(read) == 7


def test_the_search_finds_what_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    theirs = rng.integers(0, 2, (600, 256), dtype=np.uint8)
    ours = theirs[::-1].copy()
    for number, bits in enumerate(ours):
        bits[rng.choice(256, number % 60, replace=False)] ^= 1
    distance = np.array([(bits != theirs).sum(axis=1) for bits in ours])
    found = np.zeros(distance.shape, bool)
    found[tuple(close_pairs(np.packbits(ours, axis=1), np.packbits(theirs, axis=1)).T)] = True
    assert found[distance <= 10].all() and found[distance <= 20].mean() > 0.98 and not found[distance > RADIUS].any()


def test_a_crowd_of_equal_hashes_gives_a_few_pairs_each_and_no_hashes_give_none():
    crowd = np.zeros((500, 32), np.uint8)
    assert np.bincount(close_pairs(crowd, crowd)[:, 0]).tolist() == [CLOSEST] * 500
    assert len(close_pairs(crowd, crowd[:0])) == len(close_pairs(crowd[:0], crowd)) == 0


@pytest.fixture
def leaky(tmp_path):
    """A train and a test entry. Training image 2 is an altered copy of the test image, and 3 has its bytes."""
    (tmp_path / "instances2.png").write_bytes(altered(textured(tmp_path / "test9.png", 0)))
    textured(tmp_path / "instances3.png", 0)
    picture(tmp_path / "instances1.png", (64, 48))
    train = coco(tmp_path, {1: [("dog", BOX)], 2: [("cat", BOX)], 3: [("dog", BOX)]})
    return train, coco(tmp_path, {9: [("cat", BOX)]}, "test")


@pytest.mark.slow
def test_the_audit_names_a_near_copy_and_changes_no_shot_or_reference(leaky, capsys):
    def study(**options):
        settings = {"novel": ["cat"], "phase": "novel", "k_shot": 1, **options}
        return module(train={"e": leaky[0]}, test={"t": leaky[1]}, fewshot=settings).fewshot, capsys.readouterr().out

    (searched, shown), (plain, silent) = study(), study(near_copy_seconds=0)
    assert re.search(r"1 more are near copies.*\n.*instances2.png ~ .*test9.png \(a shot of cat\)", shown)
    assert "were not looked for" in silent and " ~ " not in silent
    assert searched.details == plain.details and [item.key for item in searched.references["cat"]] == ["2"]
    with pytest.raises(ConfigError, match="near_copy_seconds must be"):
        FewShot(novel=["cat"], near_copy_seconds=-1)


def test_check_names_a_near_copy_and_fails_only_for_equal_bytes(leaky, tmp_path):
    report = tmp_path / "report.json"
    entries = f"+data.train.e.path={leaky[0]['path']}", f"+data.val.v.path={leaky[1]['path']}"
    arguments = "check", "data=custom", *entries, "--json", report
    with pytest.raises(SystemExit, match="1"):
        command(*arguments)
    found, copy, original = json.loads(report.read_text()), f"{tmp_path}/instances2.png", f"{tmp_path}/test9.png"
    assert found["near_copies"] == [{"where": "train.e and val.v", "train": copy, "evaluation": original}]
    assert list(found["faults"]) == ["train/test overlap"]
    textured(tmp_path / "instances3.png", 1)
    shown = command(*arguments)
    assert f"{copy} ~ {original}" in shown and "0 faults, 1 near copies." in shown
    assert "opies" not in command(*arguments, "--no-near-copies").replace(str(tmp_path), "")

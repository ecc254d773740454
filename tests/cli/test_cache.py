import contextlib
import gc
import json
import multiprocessing
import os
import pickle
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from lit_mm import Pipeline
from lit_mm.fewshot.copies import remembered
from lit_mm.runtime.cache import Label, Store, cache_folder, hold, lock_for
from lit_mm.sources import storage
from lit_mm.sources.formats.hf import saved_copy
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.sources.storage import remote
from lit_mm.tools.cache_contents import FILE_FOLDERS, ITEM_FOLDERS
from tests.support import ROOT, chat, coco, command, picture, python, refusal, shard, write_json

FORK, DAY = multiprocessing.get_context("fork"), 24 * 3600


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def chats(path, count):
    return write_json(path, [chat("q", f"answer {number}", id=number) for number in range(count)])


def opened(path, **settings):
    return open_source(Source(str(path), **settings))[2]


def _path_of_index(path, settings):
    return opened(path, **settings).path


def indexed(path, **settings):
    """The file of an index, opened by a job that has ended."""
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(_path_of_index, path, settings).result()


def files_in(folder):
    found = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {os.path.relpath(path, folder) for path in found}


def age(folder, days):
    for name in files_in(folder):
        os.utime(folder / name, (time.time() - days * DAY,) * 2, follow_symlinks=False)


@contextlib.contextmanager
def job(begin, then=lambda _: None):
    """A process that has done `begin` when the block starts, and must succeed at `then` after it."""
    ours, theirs = FORK.Pipe()

    def work():
        kept = begin()
        theirs.send("begun")
        theirs.recv()
        then(kept)

    process = FORK.Process(target=work)
    process.start()
    theirs.close()
    assert ours.recv() == "begun"
    try:
        yield process
    finally:
        if process.is_alive():
            ours.send("go on")
            process.join()
            assert process.exitcode == 0


def test_a_new_index_supersedes_only_that_of_the_same_source_and_settings(tmp_path, cache):
    path = chats(tmp_path / "a.json", 2)
    others = {indexed(chats(tmp_path / "b.json", 2)), indexed(path, ignore=["x"])}
    earlier = [indexed(chats(path, count)) for count in (3, 4, 5)]
    assert set(cache.glob("index/*.arrow")) == {*others, earlier[-1]}
    assert not [name for name in files_in(cache / "index") if name.startswith((earlier[0].stem, earlier[1].stem))]


def test_a_new_worker_of_a_running_job_can_open_an_index_that_was_superseded_and_pruned(tmp_path, cache):
    image = picture(tmp_path / "a.png").read_bytes()
    path = shard(tmp_path / "a.tar.gz", {"0.png": image, "0.txt": "first"})  # Its images are copied into the cache.
    file = indexed(path)

    def read(pickled):
        sample = pickle.loads(pickled)[0]
        assert sample.captions == ("first",) and storage.read_bytes(sample.image.path, sample.image.span) == image

    def begin():
        pickled = pickle.dumps(opened(path))
        with job(lambda: None, lambda _: gc.collect()):  # A worker's end must not end its parent's hold.
            return pickled

    with job(begin, read):
        assert indexed(shard(path, {"0.png": image, "0.txt": "the second"})) != file
        assert "in use" in command("cache") and "that running jobs use" in command("cache", "prune", "--all")
    command("cache", "prune")
    assert not list(cache.glob(f"index/{file.stem}*"))


def test_a_killed_job_holds_nothing_here_and_for_a_week_on_another_machine(tmp_path, cache):
    def killed_with(path):
        with job(lambda: opened(path)) as process:
            process.kill()
            process.join()

    killed_with(chats(tmp_path / "a.json", 2))
    command("cache", "prune", "--all")
    assert files_in(cache) == set()

    killed_with(tmp_path / "a.json")
    (holds,) = cache.glob("holds/*.items")
    holds.rename(holds.with_name(f"other.{holds.name}"))
    for days, left in ((6, 1), (8, 0)):
        age(cache, days)
        command("cache", "prune", "--all")
        assert len(list(cache.glob("index/*.arrow"))) == left


def test_a_job_that_ends_leaves_no_holds(tmp_path, cache):
    python("-m", "lit_mm", "dump", chats(tmp_path / "a.json", 2))
    assert list((cache / "holds").iterdir()) == []


def test_indexes_of_other_versions_are_outdated_and_no_new_index_supersedes_them(tmp_path, cache, monkeypatch):
    path = chats(tmp_path / "a.json", 2)
    with monkeypatch.context() as patch:
        for module in ("opening", "index.build"):
            patch.setattr(f"lit_mm.sources.{module}.readers_hash", lambda: "0" * 8)
        theirs = indexed(path)
    ours, unknown = indexed(path), indexed(chats(tmp_path / "b.json", 2))
    unknown.with_suffix(".about").write_text('{"version": 1}\n{}\n')
    assert theirs.exists() and re.search(r"a.json +outdated: of another version", command("cache"))
    for days, left in ((0, {ours, unknown}), (2, {ours})):  # A job that writes such a label may still be running.
        age(cache, days)
        command("cache", "prune")
        assert set(cache.glob("index/*.arrow")) == left


def test_damaged_and_unfinished_items_are_outdated_unless_a_job_is_making_them(tmp_path, cache):
    os.truncate(indexed(chats(tmp_path / "a.json", 2)), 100)
    draft = cache_folder("demo") / f"{'a' * 8}.partial"

    def begin():
        hold(draft)
        Label("a demo").write(draft)
        draft.mkdir()

    with job(begin):
        assert "outdated: damaged" in command("cache", "prune") and draft.exists()
    assert "left by a job that ended" in command("cache", "prune")
    assert not draft.exists() and files_in(cache / "index") == set()


def test_pruning_takes_what_is_outdated_and_with_an_age_what_was_not_used(tmp_path, cache):
    files = {name: indexed(chats(tmp_path / f"{name}.json", 2)) for name in ("gone", "changed", "idle", "used")}
    (tmp_path / "gone.json").unlink()
    chats(tmp_path / "changed.json", 3)
    age(cache, 10)
    indexed(tmp_path / "used.json")
    shown = command("cache")
    assert re.search(r"gone.json: 2 samples +outdated: its source is gone", shown)
    assert re.search(r"changed.json: 2 samples +outdated: its files have changed", shown)
    assert re.search(rf"idle.json: 2 samples +1 +[\d.]+ kB +{time.localtime(time.time() - 10 * DAY).tm_year}-", shown)
    for options, left in (
        (["--all", "--dry-run"], list(files)),
        ([], ["idle", "used"]),
        (["--older-than", 11], ["idle", "used"]),
        (["--older-than", 9], ["used"]),
        (["--all"], []),
    ):
        command("cache", "prune", *options)
        assert [name for name, file in files.items() if file.exists()] == left


class Rows:
    _fingerprint = "0123456789abcdef"

    def to_parquet(self, path):
        with open(path, "wb") as file:
            file.write(b"PAR1")


def fill(folder):
    """By the real writers, but for those that need a model, the demo or the Hub."""
    task = {"name": "layout", "size": 8, "instance_size": 8}
    entry = coco(folder, {1: [("cat", [0, 0, 20, 20])]}, size=(256, 256)) | {"task": task}
    Pipeline(train={"a": entry}, num_workers=0, batch_size=1).train_loader().next_batch()
    saved_copy(Rows(), None)
    remote.read_bytes(f"file://{entry['path']}", None)
    with remembered("hashes") as known, lock_for(cache_folder("locks") / ("a" * 15)):
        known[1] = b"x"
    for name in ("features", "hashes", "packing"):
        Store(name).write("a" * 64, b"x")
    (cache_folder("features") / f".{'b' * 64}.v1.77.partial").write_bytes(b"x")
    (cache_folder("demo") / ("a" * 8) / "images").mkdir(parents=True)
    (links := cache_folder("hub") / f"{'a' * 16}-{'c' * 12}").mkdir()
    (links / "rows.json").symlink_to(entry["path"])
    for item in (cache_folder("demo") / ("a" * 8), links):
        Label("a folder").write(item)


def test_every_kind_is_shown_and_can_be_pruned_and_nothing_else_is_touched(tmp_path, cache):
    with job(lambda: fill(tmp_path)):
        pass
    shown = command("cache")
    listed = set(re.findall(r"^ (\w+)  ", shown, re.M)) - {"folder"}
    assert {folder.name for folder in cache.iterdir()} - {"holds"} == listed
    assert "Left alone" not in shown

    names = ["notes.txt", "index/mine.arrow", f"index/{'1' * 32}.arrow", f"index/{'2' * 32}.npy", f"remote/{'3' * 32}"]
    names += ["datasets/train.parquet", f"datasets/{'4' * 16}.parquet", "demo/20240101/a.txt", "crops/a/b.jpg"]
    names += [f"hub/{'5' * 16}-{'5' * 12}/mine", f"packing/{'6' * 16}.json", "locks/01", f"hashes/{'7' * 64}"]
    names += [f"index/{next(cache.glob('index/*.arrow')).name}.bak", "holds/mine.items"]
    names += ["features/face.v2", "crops/2024.v1", "locks/db.lock"]
    names += [f"datasets/2024-01-01{ending}" for ending in (".about", ".parquet", "/a.txt")]
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("[1]")
    (cache / "crops" / f"{'8' * 16}.v1").symlink_to(tmp_path / "instances.json")
    (cache / "demo" / ("a" * 8) / "out").symlink_to(tmp_path)
    shutil.move(cache / "copies", tmp_path / "elsewhere")
    (cache / "copies").symlink_to(tmp_path / "elsewhere")
    outside = {name for name in files_in(tmp_path) if not name.startswith("cache")}

    age(cache, 100)
    command("cache", "prune", "--older-than", 1)
    assert (cache / "demo" / ("a" * 8)).is_dir(), "a checkpoint of the demo needs it"
    assert "Left alone" in command("cache", "prune", "--all")
    assert files_in(cache) == {*names, f"crops/{'8' * 16}.v1"}
    assert {name for name in files_in(tmp_path) if not name.startswith("cache")} == outside


def test_the_command_knows_every_folder_that_the_package_writes_to():
    code = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "lit_mm").rglob("*.py"))
    assert set(re.findall(r'(?:cache_folder|Store)\("(\w+)"', code)) == {*FILE_FOLDERS, *ITEM_FOLDERS}


def test_trimming_a_bounded_folder_spares_what_is_not_ours():
    folder = cache_folder("crops")
    (folder / "photos").mkdir()
    for name in ("a" * 16 + ".v1", "mine.jpg"):
        (folder / name).write_text(json.dumps("x" * 100))
    Store("crops", 10).write("b" * 32, bytes(100))
    assert sorted(file.name for file in folder.iterdir()) == ["mine.jpg", "photos"]


def test_wrong_options_are_refused_and_an_absent_cache_is_not_made(cache, capsys):
    assert "lit-mm cache prune" in refusal(capsys, "cache", "--all")
    assert "0 or more" in refusal(capsys, "cache", "prune", "--older-than", "nan")
    assert "0 bytes" in command("cache") and "0 bytes" in command("cache", "prune", "--all") and not cache.exists()
    cache.touch()
    assert "LIT_MM_CACHE" in refusal(capsys, "cache")

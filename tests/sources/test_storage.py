"""Links, archives that change, servers that fail, files that would fill the memory, and a read-only cache."""

import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from lit_mm.errors import DataError, LitMMWarning, StorageError
from lit_mm.sources import storage
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.sources.textfiles import read_lines
from tests.sources.loopback import files_of, serving
from tests.support import ROOT, batches, captions, coco, dump, module, picture, python, shard, unavailable
from tests.warm import warm_starts


def index_of(path):
    return open_source(Source(str(path)))[2]


@pytest.mark.parametrize("pattern", ["", "**/*.png"])
@pytest.mark.parametrize("targets", [["."], ["."] * 6, ["..", "../..", "link2"]])
def test_a_link_that_leads_back_adds_no_samples(tmp_path, targets, pattern):
    for name in ("set/cat/1.png", "set/cat/2.png", "beside/3.png"):
        picture(tmp_path / name)
    for number, target in enumerate(targets):
        (tmp_path / f"set/cat/link{number}").symlink_to(target)
    assert storage.expand(f"{tmp_path}/set/**/*.png") == [f"{tmp_path}/set/cat/{n}.png" for n in (1, 2)]
    assert len(open_source(Source(str(tmp_path / "set" / pattern)), "imagefolder")[2]) == 2


def test_a_link_to_a_folder_elsewhere_is_followed_and_a_second_one_is_named(tmp_path):
    picture(tmp_path / "elsewhere/1.png")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/cat").symlink_to(tmp_path / "elsewhere")
    assert [sample["key"] for sample in dump(tmp_path / "set")] == ["cat/1"]
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    with pytest.warns(LitMMWarning, match="several names"):
        index_of(tmp_path / "set")


def test_folders_that_all_link_to_each_other_are_refused(tmp_path):
    for one in range(12):
        picture(tmp_path / f"{one}/1.png")
        for other in range(12):
            (tmp_path / f"{one}/to{other}").symlink_to(f"../{other}")
    with pytest.raises(DataError, match="in over 64 ways"):
        index_of(tmp_path)


def test_deep_folders_are_read_or_refused(tmp_path):
    picture(tmp_path.joinpath(*"d" * 20, "1.png"))
    assert len(index_of(tmp_path)) == 1
    picture(tmp_path.joinpath(*"d" * 70, "2.png"))
    with pytest.raises(DataError, match="folders deep"):
        index_of(tmp_path)
    assert len(index_of(tmp_path.joinpath(*"d" * 20))) == 2


def write_archive(path, width):
    members = {}
    for n in range(4):
        members |= {f"{n}.png": picture(path.with_name("p.png"), (width, 30), n).read_bytes(), f"{n}.txt": f"box {n}"}
    if path.suffix != ".zip":
        return shard(path, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_replaced_archive_stops_the_run_and_a_new_run_reads_it(tmp_path, name, remote):
    write_archive(tmp_path / name, 40)
    with serving(files_of(tmp_path)) as url:
        path = f"{url if remote else tmp_path}/{name}"
        old = index_of(path)
        assert measure(old[0]).image.width == 40
        for_worker = pickle.dumps(old)
        write_archive(tmp_path / name, 8)
        new = index_of(path)
        for stale in (old, pickle.loads(for_worker)):
            for row in (0, 3):
                with pytest.raises(StorageError, match="changed or removed during the run"):
                    measure(stale[row])
            assert measure(new[3]).image.width == 8
        (tmp_path / name).unlink()
        with pytest.raises(StorageError, match="changed or removed"):
            measure(new[1])


def test_the_indexs_own_images_are_watched_too(tmp_path):
    index = index_of(write_archive(tmp_path / "a.tar.gz", 40))
    index.path.unlink()
    index_of(tmp_path / "a.tar.gz")
    assert measure(index[0]).image.width == 40
    Path(index[0].image.path).write_bytes(b"other")
    with pytest.raises(StorageError, match="changed or removed"):
        measure(index[0])
    assert measure(index_of(tmp_path / "a.tar.gz")[0]).image.width == 40


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_replaced_shard_is_never_a_bad_sample(tmp_path, workers):
    entry = {"a": str(write_archive(tmp_path / "a.tar", 40))}
    data = module(train=entry, num_workers=workers, error_budget=1, run_dir=tmp_path / "run")
    batches(data, 1)
    write_archive(tmp_path / "a.tar", 41)
    with pytest.raises(StorageError, match="changed or removed"):
        batches(data, 40)
    data.teardown()
    assert not (tmp_path / "run/skipped.jsonl").exists()


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("ask", [storage.exists, storage.read_bytes, storage.expand])
def test_a_failing_server_is_asked_again_and_then_stops_the_run(monkeypatch, status, ask):
    monkeypatch.setenv("LIT_MM_RETRY_SECONDS", "0.1")
    with serving(lambda *_: (status, b"", {})) as url, pytest.raises(StorageError, match=f"{status}.*RETRY_SECONDS"):
        ask(f"{url}/a.png")
    monkeypatch.delenv("LIT_MM_RETRY_SECONDS")
    failures = [(status, b"", {})] * 2
    with serving(lambda *_: failures.pop() if failures else (200, b"image", {})) as url:
        assert ask(f"{url}/a.png") in (True, b"image", [f"{url}/a.png"])


def test_only_404_is_missing():
    with serving(lambda _, path: (int(path[1:]), b"", {})) as url:
        assert not storage.exists(f"{url}/404")
        with pytest.raises(FileNotFoundError):
            storage.read_bytes(f"{url}/404")
        with pytest.raises(StorageError, match="credentials"):
            storage.exists(f"{url}/403")


def repeated(path, head, piece, megabytes, tail=b""):
    """A gzip file may be many streams end to end, which makes a large one quick to write."""
    pack = gzip.compress if path.suffix == ".gz" else bytes
    block = pack(piece * ((8 << 20) // len(piece)))
    with open(path, "wb") as file:
        file.writelines([pack(head), *[block] * (megabytes // 8), pack(tail)])
    return path


def tar_bomb(folder):
    member = tarfile.TarInfo("0.png")
    member.size = 1 << 29
    return repeated(folder / "a.tar.gz", member.tobuf(), b"\0", 8000)


CELL, RECORD = b'image,caption\na.png,"', b'{"image": "a.png", "caption": "'
HUGE = {
    "counting": (lambda folder: folder / "{0..9999999999}.tar", "does not exist"),
    "cell": (lambda folder: repeated(folder / "a.csv", CELL, b"a", 200, b'"\n'), "longer than"),
    "cell of quotes": (lambda folder: repeated(folder / "a.csv", CELL, b'a "" b', 200, b'"\n'), "longer than"),
    "cell of lines": (lambda folder: repeated(folder / "a.csv", CELL, b"a\n", 200, b'"\n'), "too long"),
    "json text": (lambda folder: repeated(folder / "a.jsonl", RECORD, b"a [", 200, b'"}\n'), "longer than"),
    "first line": (lambda folder: repeated(folder / "a.jsonl.gz", RECORD, b"a", 2000), "longer than|bomb"),
    "blank lines": (lambda folder: repeated(folder / "a.jsonl.gz", b"", b"\n", 8000), "bomb"),
    "records": (lambda folder: repeated(folder / "a.jsonl.gz", b"", RECORD + b'a"}\n', 8000), "bomb"),
    "rows": (lambda folder: repeated(folder / "a.csv.gz", b"\xef\xbb\xbfimage,caption\n", b"a,b\n", 8000), "bomb"),
    "tar": (tar_bomb, "bomb"),
}
LIMITED = """
import resource
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
from lit_mm.cli import main
main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory is Linux's")
@pytest.mark.parametrize("case", HUGE)
def test_a_huge_input_is_refused_within_5_s_of_processor_time_and_500_mb(tmp_path, case):
    write, causes = HUGE[case]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
    done = python("-c", LIMITED, "dump", write(tmp_path), check=False, env=env)
    shutil.rmtree(tmp_path)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr[-2000:]
    assert any(cause in done.stderr for cause in causes.split("|"))


@pytest.mark.slow
def test_a_large_gzip_file_of_real_records_reads(tmp_path):
    lines = [json.dumps({"image": f"{n}.png", "caption": "a cat on a mat " * 20}) + "\n" for n in range(20_000)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()) * 25)
    assert sum(map(len, lines)) * 25 > 160e6
    assert sum(1 for _ in read_lines(f"{tmp_path}/a.jsonl.gz")) == 25 * len(lines)


RUN = """
import json, sys
from itertools import islice
import datasets
from lit_mm import Pipeline
from lit_mm.demo import demo_folder
demo_folder()
texts, boxes, run = json.loads(sys.argv[1])
rows = [{"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")]}]
loaded = datasets.Dataset.from_list(rows)
shots = {"novel": ["dog"], "phase": "novel", "k_shot": 2, "balanced": True}
for options in (
    {"train": {"a": texts, "b": {"path": loaded}}, "error_budget": 1, "run_dir": run},
    {"train": {"a": {**boxes, "task": "fewshot_classification"}}, "fewshot": shots},
):
    pipeline = Pipeline(processor="tiny", num_workers=0, max_length=4096, **options)
    for batch in islice(pipeline.train_loader(), 3):
        print("batch", batch.keys, int(batch.images.sum()))
"""
READ_ONLY = 'mount --bind "$LIT_MM_CACHE" "$LIT_MM_CACHE" && mount -o remount,bind,ro "$LIT_MM_CACHE" && exec "$@"'


@pytest.fixture
def with_cache(tmp_path):
    """Runs Python with a cache of its own. Permissions do not bind root, so a private mount makes it read-only."""
    (tmp_path / "cache").mkdir()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "LIT_MM_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}

    def run(*arguments, read_only):
        before = ["unshare", "--map-root-user", "--mount", "sh", "-c", READ_ONLY, "sh"] * read_only
        return subprocess.run([*before, sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)

    if not shutil.which("unshare") or run("-c", "", read_only=True).returncode:
        unavailable("no private mount namespace can be made")
    return run


@pytest.mark.slow
def test_a_warm_read_only_cache_serves_bad_samples_crops_shots_and_the_demo(tmp_path, with_cache, demo):
    cache = tmp_path / "cache"
    shutil.copytree(demo, cache / "demo" / demo.name)
    texts = captions(tmp_path / "texts", 4)
    next((tmp_path / "texts").rglob("*.png")).write_bytes(b"damaged")
    objects = {key: [(("cat", "dog")[key % 2], [0, 0, 99, 99])] for key in range(6)}
    boxes = coco(tmp_path / "boxes", objects, size=(300, 300))

    def found(run, read_only):
        done = with_cache("-c", RUN, json.dumps([texts, boxes, str(tmp_path / run)]), read_only=read_only)
        assert done.returncode == 0, done.stderr[-2000:]
        assert len((tmp_path / run / "skipped.jsonl").read_text().splitlines()) == 1
        return [line for line in done.stdout.splitlines() if line.startswith("batch ")]

    with warm_starts():
        warming = found("first", read_only=False)
    for optional in ("crops", "locks"):
        shutil.rmtree(cache / optional)
    assert warming and found("second", read_only=True) == warming


@pytest.mark.slow
def test_a_cold_read_only_cache_gives_one_line(tmp_path, with_cache):
    path = captions(tmp_path, 2)["path"]
    for _ in ("without an index folder", "with one"):
        done = with_cache("-m", "lit_mm", "dump", path, read_only=True)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "Set LIT_MM_CACHE" in done.stderr
        (tmp_path / "cache/index").mkdir(exist_ok=True)

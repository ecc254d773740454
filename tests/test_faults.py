import contextlib
import json
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch

from lit_mm.errors import BadSample, ConfigError, LitMMError, StorageError
from lit_mm.samples import ImageRef
from lit_mm.sources.headers import read_header
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.training.checkpoint.record import read_checkpoint
from lit_mm.training.checkpoint.saving import AtomicCheckpointIO
from tests.support import batches, captions, chat, module, python, refusal, wait_for, write_json

FORK = multiprocessing.get_context("fork")


@pytest.mark.slow
def test_mutated_files_give_samples_or_our_own_errors(own_cache):
    outcomes = json.loads(python("-m", "tests.sources.fuzz", 4000).stdout)
    assert min(outcomes["read"], outcomes["refused"]) > 500


@pytest.mark.slow
def test_twenty_kills_while_indexing_and_saving_each_leave_a_clean_restart(tmp_path, monkeypatch):
    path, last = (
        write_json(tmp_path / "c.json", [chat("q", f"answer {n}", id=n) for n in range(5000)]),
        tmp_path / "run/last.ckpt",
    )

    def save(step):
        AtomicCheckpointIO().save_checkpoint({"lit_mm": {"version": 1}, "weights": torch.full((1 << 21,), step)}, last)

    def drafts():
        return list(tmp_path.rglob("*.partial"))

    def save_forever():
        for step in range(10**6):
            save(step)

    rng, caught = random.Random(0), 0
    save(0)
    for number in range(20):
        monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / f"cache{number}"))
        indexing = number % 2
        process = FORK.Process(target=(lambda: open_source(Source(path))) if indexing else save_forever)
        process.start()
        wait_for(lambda process=process: drafts() or not process.is_alive())
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        caught += bool(drafts())
        if indexing:
            assert open_source(Source(path))[2][4999].turns[1].text == "answer 4999"
        else:
            weights = read_checkpoint(last)["weights"]
            assert weights.min() == weights.max()
            save(0)
        assert not drafts()
    assert caught >= 8


@contextlib.contextmanager
def disk_full_at(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoint_and_no_half_index(tmp_path, monkeypatch):
    path, last = (
        write_json(tmp_path / "c.json", [chat("q", "a" * 999, id=n) for n in range(3000)]),
        tmp_path / "last.ckpt",
    )
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))
    AtomicCheckpointIO().save_checkpoint({"step": 1}, last)
    with disk_full_at(1 << 20), pytest.raises(StorageError, match=r"last\.ckpt"):
        AtomicCheckpointIO().save_checkpoint({"step": torch.zeros(1 << 20)}, last)
    with disk_full_at(1 << 20), pytest.raises(StorageError, match="cannot write"):
        open_source(Source(path))
    assert torch.load(last) == {"step": 1} and not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.arrow")]
    assert len(open_source(Source(path))[2]) == 3000


def test_a_worker_that_dies_during_a_save_is_not_taken_for_a_full_disk(tmp_path):
    class Interrupting:
        def __reduce__(self):  # torch raises this from its SIGCHLD handler, wherever the program is.
            raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")

    with pytest.raises(RuntimeError, match="killed by signal"):
        AtomicCheckpointIO().save_checkpoint({"step": Interrupting()}, tmp_path / "last.ckpt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".images", ".about", ".arrow", ".v1"])
def test_a_kill_just_before_any_file_of_a_set_up_gets_its_name_leaves_no_draft_after_the_next(
    suffix, tmp_path, monkeypatch
):
    path, rename = write_json(tmp_path / "c.json", [chat("q", "a")]), os.replace
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))

    def killed():
        os.replace = lambda draft, target: os._exit(9) if target.suffix == suffix else rename(draft, target)
        open_source(Source(path))

    (process := FORK.Process(target=killed)).start()
    process.join()
    assert process.exitcode == 9 and list(tmp_path.rglob("*.partial"))
    assert len(open_source(Source(path))[2]) == 1 and not list(tmp_path.rglob("*.partial"))


class Payload:
    def __reduce__(self):
        return os.getcwd, ()


def test_a_checkpoint_is_never_unpickled(tmp_path, capsys):
    torch.save({"lit_mm": {"version": 1}, "extra": Payload()}, tmp_path / "a.ckpt")
    assert "not a readable checkpoint" in refusal(capsys, "export", tmp_path / "a.ckpt", tmp_path / "out")


def test_a_password_in_a_url_is_refused_and_repeated_nowhere(tmp_path, capsys):
    url = "s3://name:hunter2@bucket/c.json"
    assert "hunter2" not in refusal(
        capsys, "train", "data=custom", f"+data.train.c.path='{url}'", f"run_dir={tmp_path}"
    )
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
    with pytest.raises(ConfigError, match="holds a password") as error:
        module(train={"c": {"path": url}})
    assert "hunter2" not in str(error.value)


def test_an_image_of_too_many_pixels_is_refused_by_its_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 20000 20000 255\n")
    with pytest.raises(BadSample, match="too large"):
        read_header(ImageRef(str(tmp_path / "a.ppm")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[" * 100_000, "nested too deeply"), ('[{"conversations": "' + "a" * (70 << 20), "longer than")],
    ids=["nesting", "size"],
)
def test_a_record_beyond_the_limits_is_refused(tmp_path, capsys, content, cause):
    (tmp_path / "c.json").write_text(content)
    assert cause in refusal(capsys, "dump", tmp_path / "c.json", "--format", "llava")


def test_a_sample_of_too_many_images_is_bad(tmp_path):
    captions(tmp_path, 1)
    # The good records serve as substitutes, or the bad one would be read 64 times in its own place.
    records = [chat("Q", "A", image=["captions0.png"] * count) for count in (2049, 1, 1, 1)]
    path = write_json(tmp_path / "captions/c.json", records)
    with pytest.raises(LitMMError, match="more than 2,048 images"):
        batches(module(train={"c": {"path": path}}, group_by_length=False, on_error="raise"), 1)

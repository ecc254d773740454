"""The files of the feature cache, under real processes and real damage."""

import multiprocessing
import os
import resource
import shutil
import signal
import time
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from lit_mm.errors import LitMMWarning
from lit_mm.models.feature_store import FeatureStore
from lit_mm.runtime import cache

FORK = multiprocessing.get_context("fork")
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def key(number):
    return f"{number:02x}" + "0" * 30


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path))


def get(store, number, meanwhile=lambda: None):
    """Whether the features of `number` had to be made. They must be right either way."""

    def make():
        meanwhile()
        return {"states": torch.full((500,), number, dtype=torch.bfloat16)}

    before, states = store.made, store.get(key(number), make)["states"]
    assert states.dtype == torch.bfloat16 and states.tolist() == [number] * 500
    return store.made > before


def exit_codes(work, count=1):
    processes = [FORK.Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(30)
    return [process.exitcode for process in processes]


def test_a_file_is_as_the_manual_says():
    store = FeatureStore(10**6)
    get(store, 7)
    stored = (store.folder / f"{key(7)}.v1").read_bytes()
    assert load(stored[:-4])["states"].tolist() == [7] * 500
    assert int.from_bytes(stored[-4:], "little") == zlib.crc32(f"{key(7)}.v1".encode() + stored[:-4])


def test_a_damaged_or_misplaced_file_is_made_again():
    store = FeatureStore(10**6)
    assert get(store, 1) and get(store, 2)
    file = store.folder / f"{key(1)}.v1"
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 20, 600, len(whole) - 1)]
    for damaged in (
        b"",
        whole[:3],
        whole[:-100],
        bytes(len(whole)),
        (store.folder / f"{key(2)}.v1").read_bytes(),
        *flipped,
    ):
        file.write_bytes(damaged)
        assert get(store, 1) and not get(store, 1)


def test_the_limit_holds_and_what_is_in_use_stays():
    store = FeatureStore(10_000)
    (store.folder / f".{key(0)}.v1.123.partial").write_bytes(bytes(5000))
    get(store, 0)
    with pytest.warns(LitMMWarning, match="outgrow model.feature_cache_gb=1e-05") as caught:
        for number in range(1, 20):
            time.sleep(0.005)  # Files' times are coarse.
            assert get(store, number) and not get(store, 0)
            assert sum(file.stat().st_size for file in store.folder.iterdir()) <= 10_000
    assert len(caught) == 1 and not list(store.folder.glob(".*"))
    assert not get(store, 19) and get(store, 1)


@forks
def test_processes_that_want_the_same_features_at_once_make_them_once(tmp_path):
    together = FORK.Barrier(3)

    def work():
        store = FeatureStore(10**6)
        together.wait()
        for number in range(4):
            if get(store, number, lambda: time.sleep(0.03)):
                (tmp_path / f"made {number} {os.getpid()}").touch()

    assert exit_codes(work, 3) == [0, 0, 0]
    assert sorted(file.name.split()[1] for file in tmp_path.glob("made *")) == ["0", "1", "2", "3"]


@forks
def test_a_writer_that_dies_in_the_middle_of_a_file_leaves_no_lock_and_nothing_that_is_read():
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        get(FeatureStore(10**6), 1)

    assert exit_codes(work) == [-signal.SIGXFSZ]
    store = FeatureStore(10**6)
    assert [file.stat().st_size for file in store.folder.iterdir()] == [300]
    assert get(store, 1) and not get(store, 1)


@forks
def test_a_write_that_fails_is_named_once_and_the_run_goes_on():
    def work():
        store = FeatureStore(10**6)
        get(store, 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        with pytest.warns(LitMMWarning, match="are not kept in .*: File too large") as caught:
            assert get(store, 1) and get(store, 2) and not get(store, 0)
        assert len(caught) == 1 and [file.name for file in store.folder.iterdir()] == [f"{key(0)}.v1"]

    assert exit_codes(work) == [0]


@forks
def test_a_read_only_cache_serves_what_it_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Another user may not pass through the folders above it.
    monkeypatch.setattr(cache, "cache_root", Path)
    store = FeatureStore(10**6)
    get(store, 0)
    (tmp_path / "locks").chmod(0o555)
    store.folder.chmod(0o555)

    def work():
        if os.geteuid() == 0:  # root may write anywhere.
            tmp_path.chmod(0o755)
            os.setuid(65534)
        with pytest.warns(LitMMWarning, match="are not kept in .*: Permission denied"):
            assert not get(store, 0) and get(store, 1) and get(store, 1)

    assert exit_codes(work) == [0]


def test_the_end_of_a_disk_is_left_for_checkpoints(monkeypatch):
    store, real = FeatureStore(10**6), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(total=10**12, free=10**10))
    with pytest.warns(LitMMWarning, match="its disk is nearly full"):
        assert get(store, 1) and get(store, 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(total=10**11, free=10**10))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert get(store, 1) and not get(store, 1)

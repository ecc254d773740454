import gc
import json
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import pytest

from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from tests.support import captions, chat, picture, write_json


def index_of(path):
    return open_source(Source(path))[2]


def built(path):
    index = index_of(path)
    return index.path, index.path.stat().st_ino, len(index)


def test_an_index_is_reused_until_its_file_changes_and_the_data_is_not_written_to(tmp_path):
    path = captions(tmp_path, 3)["path"]
    before, first = sorted(tmp_path.rglob("*")), built(path)
    assert built(path) == first and sorted(tmp_path.rglob("*")) == before
    with open(path, "a") as file:
        file.write(json.dumps({"image": "more.png", "caption": "x"}))
    assert built(path)[2] == 4


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_damaged_index_is_built_again(tmp_path, keep):
    path = captions(tmp_path, 3)["path"]
    file = built(path)[0]
    os.truncate(file, int(keep * file.stat().st_size))
    assert [sample.key for sample in index_of(path)] == ["0", "1", "2"]


def test_an_index_in_use_keeps_no_file_open_so_that_a_mix_can_have_many_entries(tmp_path):
    path = captions(tmp_path, 3)["path"]
    built(path)
    gc.collect()
    before = psutil.Process().num_fds()
    index = index_of(path)
    assert index[2].key == "2" and psutil.Process().num_fds() == before


def test_images_that_arrive_later_are_found(tmp_path):
    path = write_json(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x"}])
    assert index_of(path).summary.missing_images == 1
    image = picture(tmp_path / "images" / "a.png")
    assert index_of(path)[0].image.path == str(image)


def test_the_fingerprint_survives_a_move(tmp_path):
    first = index_of(captions(tmp_path, 3)["path"])
    shutil.move(tmp_path / "captions", tmp_path / "moved")
    assert index_of(tmp_path / "moved/captions.jsonl").summary.fingerprint == first.summary.fingerprint


@pytest.mark.slow
def test_eight_processes_build_one_index_that_pickles_as_its_path(tmp_path):
    path = write_json(tmp_path / "c.json", [chat("q", f"answer {n}", id=n) for n in range(9000)])
    with ProcessPoolExecutor(8, get_context("fork")) as pool:
        assert len(set(pool.map(built, [path] * 8))) == 1
    index = index_of(path)
    assert index[8999].turns[1].text == "answer 8999" and len(pickle.dumps(index)) < 500

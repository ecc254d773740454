"""Keys and stream states that earlier versions stored."""

import json
from pathlib import Path

import numpy as np
import pytest

from lit_mm import Pipeline, migrations
from lit_mm.errors import ConfigError
from lit_mm.fewshot.manifest import find_shots
from lit_mm.fewshot.pools import Pool
from lit_mm.migrations import EarlierKeys
from lit_mm.pipeline.exclusions import excluded_rows
from lit_mm.pipeline.progress import Progress
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.stream.lanes import Topology
from lit_mm.training.config.settings import Settings
from tests.sources.earlier_keys import DATASETS
from tests.support import chat, coco, write_json

STORED = json.loads((Path(__file__).parent / "sources/earlier_keys.json").read_text())
"""By dataset, the key of each row."""


def opened(name, folder):
    example = DATASETS[name]
    example.write(folder)
    format, _, index = open_source(Source(folder, **example.options))
    return index, EarlierKeys(index, lambda: Source(folder, **example.options), format)


def excluded(index, earlier, folder, version, keys):
    """The row that each key leaves out, from a file of this version."""
    files = [
        write_json(folder.parent / f"{folder.name}-{n}.json", {"version": version, "keys": [key]})
        for n, key in enumerate(keys)
    ]
    return [excluded_rows(file, "entry", {"train": earlier}, "data")[0].item() for file in files]


@pytest.mark.parametrize("name", STORED)
def test_each_stored_key_finds_its_own_sample(name, tmp_path):
    index, earlier = opened(name, tmp_path)
    for prefix in ("", "entry/"):
        assert excluded(index, earlier, tmp_path, 1, [prefix + key for key in STORED[name]]) == list(range(len(index)))


@pytest.mark.parametrize("name", ["letters", "option texts", "option numbers", "choices without an image"])
def test_multiple_choice_questions_keep_their_keys(name, tmp_path):
    assert [sample.key for sample in opened(name, tmp_path)[0]] == STORED[name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [2, None])
def test_todays_keys_need_no_second_reading(version, tmp_path):
    index, _ = opened("grounded chats", tmp_path)
    keys = [sample.key for sample in index]
    assert excluded(index, EarlierKeys(index, pytest.fail, "llava"), tmp_path, version, keys) == [0, 1]


def test_a_plain_list_may_hold_earlier_keys_and_warns_of_one_with_two_meanings(tmp_path):
    index, earlier = opened("chats that have become alike", tmp_path)
    keys = STORED["chats that have become alike"]
    assert excluded(index, earlier, tmp_path, None, keys[:3]) == [0, 1, 2]
    with pytest.warns(UserWarning, match=f"is taken as a key of today.*write '{index.key(3)}'"):
        assert excluded(index, earlier, tmp_path, None, keys[3:4]) == [0]


def test_a_stored_key_of_a_deleted_record_is_refused_though_its_image_is_still_used(tmp_path):
    DATASETS["grounded chats"].write(tmp_path)
    (tmp_path / "t.jsonl").write_text((tmp_path / "t.jsonl").read_text().splitlines()[0])
    format, _, index = open_source(Source(tmp_path))
    earlier = EarlierKeys(index, lambda: Source(tmp_path), format)
    with pytest.raises(ConfigError, match="has no sample"):
        excluded_rows(STORED["grounded chats"][1:], "entry", {"train": earlier}, "data")


def test_a_stored_shot_is_found_by_its_earlier_key(tmp_path):
    index, earlier = opened("class numbers", tmp_path)
    pool = Pool("entry", index, np.arange(len(index)), earlier.today)
    assert [shot.row for shot in find_shots([pool], "cat", {STORED["class numbers"][1]: None}, 1)] == [1]


def identity(fingerprint, count=9, share="0.5"):
    return {
        "seed": "0",
        "train.a": f"{count} samples with the fingerprint {fingerprint}",
        "the share of train.a": share,
    }


def resume(stored, now, reselected=(), **more):
    place = {"global_batch": 2, "accumulation": 1, "steps_per_epoch": 5, "batches": 3, "cursors": {}}
    progress = Progress.from_state({"version": 1, **place, "identity": stored, **more})
    progress.check_resumable(Topology(2), now, False, reselected)


@pytest.mark.parametrize("now", [identity("new"), identity("new", 8, "0.4")])
@pytest.mark.parametrize(("named", "more"), [({}, {}), ({"the corrected reading of train.a": "x"}, {"reading": 2})])
def test_a_fingerprint_of_an_earlier_reading_resumes_with_one_warning(now, named, more):
    with pytest.warns(UserWarning, match="train.a: an earlier version.*may now be trained on") as caught:
        resume(identity("old") | named, now, ["train.a"], **more)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("now", "more"),
    [
        (identity("new"), {"reading": 2}),
        (identity("new") | {"seed": "1"}, {}),
        (identity("new", share="0.4"), {}),
        (identity("new", 8), {}),
    ],
)
def test_a_change_that_no_earlier_reading_accounts_for_is_refused(now, more):
    with pytest.raises(ConfigError, match="the data has changed"):
        resume(identity("old"), now, **more)


def test_stored_shots_are_found_whatever_the_limit_now_selects(tmp_path):
    entry = coco(tmp_path, {key: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])] for key in range(8)})
    study = {"fewshot": {"phase": "novel", "novel": ["dog"], "k_shot": 3}, "processor": "tiny", "num_workers": 0}
    first = Pipeline(train={"e": entry}, **study)
    later = Pipeline(train={"e": entry | {"limit": 2}}, **study | {"fewshot": study["fewshot"] | {"k_shot": 1}})
    later.load_state_dict(first.state_dict())
    assert later.fewshot.manifest == first.fewshot.manifest
    assert later.train_loader().next_batch().keys == first.train_loader().next_batch().keys


@pytest.mark.parametrize("has_moved", [False, True])
def test_scoring_warns_where_an_earlier_holdout_has_moved(tmp_path, has_moved, recwarn):
    entry = {"path": str(write_json(tmp_path / "chats.json", [chat(f"Question {n}?", "Yes.") for n in range(9)]))}
    trained = Pipeline(train={"e": entry | {"holdout": 3 - has_moved}}, processor="tiny", num_workers=0)
    trained.train_loader()
    state, pipeline = trained.state_dict(), Pipeline(train={"e": entry | {"holdout": 3}}, processor="tiny")
    pipeline.follow(state)
    pipeline.follow(state | {"stream": state["stream"] | {"version": 1}})
    said = [str(item.message) for item in recwarn if "val.e: an earlier version" in str(item.message)]
    assert len(said) == has_moved


def test_counts_that_were_stored_unchecked_are_whole_numbers():
    run = {"early_stopping": False, "checkpoint": {"every_n_steps": 1e3, "all_weights": None}, "seed": -1}
    stored = migrations.checkpoint({"lit_mm": {"version": 2, "data": {}, "run": run}})["lit_mm"]["run"]
    settings = Settings.of(stored)
    assert (settings.early_stopping, repr(settings.checkpoint.every_n_steps), settings.seed) == (0, "1000", -1)

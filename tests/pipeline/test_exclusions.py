"""An entry's `exclude`."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_mm import Entry, Pipeline
from lit_mm.errors import ConfigError, DataError, LitMMError, LitMMWarning
from lit_mm.pipeline.hyperparameters import storable
from tests.support import captions, coco, keys_of, write_json


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return captions(tmp_path_factory.mktemp("photos"), 20)


def pipeline(entry, **options):
    return Pipeline(train={"a": entry}, processor="tiny", num_workers=0, **options)


def keys(opened, stage="train"):
    dataset = opened.datasets[stage]["a"]
    return [dataset.key(number).removeprefix("a/") for number in range(len(dataset))]


def test_an_excluded_sample_is_never_drawn(photos):
    loader = pipeline(Entry(photos["path"], exclude=["a/3", "7", 11]), batch_size=17).train_loader()
    assert sorted(keys_of(loader)) == sorted(f"a/{n}" for n in range(20) if n not in (3, 7, 11))


@settings(max_examples=10)
@given(st.sets(st.integers(0, 19), max_size=4))
def test_excluding_moves_no_other_sample_across_holdout_or_limit(photos, numbers):
    entry, gone = {**photos, "holdout": 6, "limit": 9}, list(map(str, numbers))
    before, after = pipeline(entry), pipeline({**entry, "exclude": gone})
    for stage in ("train", "val"):
        assert keys(after, stage) == [key for key in keys(before, stage) if key not in gone]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['{"version": 1, "entry": "a", "keys": ["3", "7"]}', '\r\n[3, "a/7"]\r\n', "a/3\r\n\r\n 7 \r\n"]
)
def test_a_file_of_keys_reads_the_same_however_it_was_saved(photos, tmp_path, text, encoding):
    (file := tmp_path / "wrong").write_bytes(text.encode(encoding))
    assert keys(pipeline({**photos, "exclude": file})) == [str(n) for n in range(20) if n not in (3, 7)]


def test_a_saved_list_serves_the_entries_of_its_own_dataset_and_no_other(photos, tmp_path):
    saved = {"version": 2, "stage": "train", "entry": "b", "keys": ["3"]}
    same = write_json(tmp_path / "same.json", saved | {"dataset": "/".join(Path(photos["path"]).parts[-2:])})
    assert "3" not in keys(pipeline({**photos, "exclude": same}))
    with pytest.raises(ConfigError, match=r"saved for train\.b"):
        keys(pipeline({**photos, "exclude": write_json(tmp_path / "other.json", saved | {"dataset": "b/c.json"})}))


def test_a_key_that_starts_with_the_entrys_name_is_taken_as_it_stands(tmp_path):
    records = [{"id": key, "conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": key}]}
               for key in ("a/1", "1", "2")]  # fmt: skip
    path = write_json(tmp_path / "chats.json", records)
    assert keys(pipeline({"path": path, "exclude": ["a/1"]})) == ["1", "2"]
    assert keys(pipeline({"path": path, "exclude": ["a/a/1", "a/2"]})) == ["1"]


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["3", "b/4", "99"], "train.a: exclude: the entry has no sample 'b/4', '99'"),
        ("3", "is not a file. Give a file of keys, or the keys as a list"),
        (3, "`exclude` is a list of keys"),
        ([["3"]], "an id must be text or a number"),
        (list(range(20)), "leaves none of the 20 samples of train.a"),
    ],
)
def test_a_list_that_cannot_be_followed_is_refused(photos, exclude, message):
    with pytest.raises(LitMMError, match=message):
        pipeline({**photos, "exclude": exclude})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 3, "keys": []}, "format version 3"),
        ({"version": 1, "samples": [{"key": "a/3"}]}, "no list of `keys`"),
        ({"version": 1, "keys": ["gone"]}, "no sample 'gone'"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused_by_its_name(photos, tmp_path, content, message):
    with pytest.raises(ConfigError, match=f"wrong.json.*{message}"):
        pipeline({**photos, "exclude": write_json(tmp_path / "wrong.json", content)})


def test_a_resume_notices_that_the_file_names_other_samples(photos, tmp_path):
    entry = {**photos, "exclude": write_json(tmp_path / "wrong.json", ["3"])}
    first = pipeline(entry)
    first.train_loader().next_batch()
    entry["exclude"].write_text(json.dumps(["4"]))
    second = pipeline(entry)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match=r"the data has changed since the checkpoint: train\.a was 19 samples"):
        second.train_loader()


def test_a_checkpoint_finds_the_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = storable({"train": {"a": {"path": "a", "exclude": "wrong.json"}, "b": {"path": "b", "exclude": ["k"]}}})
    assert [entry["exclude"] for entry in stored["train"].values()] == [str(tmp_path / "wrong.json"), ["k"]]


def test_an_excluded_sample_is_no_shot_and_a_manifest_that_lists_it_is_refused(tmp_path):
    entry, fewshot = coco(tmp_path, {n: [("cat", [4, 4, 40, 40])] for n in range(6)}), {"phase": "novel", "k_shot": 2}
    fewshot["novel"] = ["cat"]
    first = pipeline(entry, fewshot=fewshot)
    gone, kept = first.fewshot.manifest["cat"]
    entry["exclude"] = [gone]
    shots = pipeline(entry, fewshot=fewshot).fewshot.manifest["cat"]
    assert len(shots) == 2 and kept in shots and gone not in shots
    manifest = write_json(tmp_path / "shots.json", first.fewshot.manifest)
    with pytest.raises(DataError, match=f"the sample '{gone}' is not in the training data.*`exclude`"):
        pipeline(entry, fewshot={**fewshot, "manifest": str(manifest)})
    with pytest.raises(DataError, match=f"the checkpoint's shots: the sample '{gone}' is not in the training data"):
        pipeline(entry, fewshot=fewshot).load_state_dict(first.state_dict())


def test_another_entry_that_still_trains_on_the_samples_gets_a_warning(photos):
    both = Pipeline(train={"a": {**photos, "exclude": [1, 2]}, "b": photos}, processor="tiny", num_workers=0)
    with pytest.warns(LitMMWarning, match="train.b still trains on 2 samples that train.a excludes"):
        both.train_loader()


def test_an_empty_file_is_refused_and_an_empty_list_is_not(photos, tmp_path):
    (file := tmp_path / "wrong.json").write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        pipeline({**photos, "exclude": file})
    assert len(keys(pipeline({**photos, "exclude": write_json(file, [])}))) == 20

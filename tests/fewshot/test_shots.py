import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_mm import MultimodalDataModule
from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.fewshot.config import PRESETS
from tests.support import coco, module, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*has only")


def box(number):
    return [number, 0, number + 10, 20]


def study(entry, **fewshot):
    return MultimodalDataModule(train={"e": entry}, fewshot={"novel": ["cat"], "phase": "novel", **fewshot}).fewshot


def shots(found, category="cat"):
    return [(item.key, item.box) for item in found.references[category]]


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 3), min_size=4, max_size=12).filter(any),
    st.integers(0, 99),
    st.sampled_from(["image", "instance"]),
    st.randoms(),
)
def test_shots_depend_on_seed_and_keys_alone_and_nest(counts, seed, unit, shuffler):
    images = {key: [("cat", box(n)) for n in range(count)] for key, count in enumerate(counts)}
    mixed = {
        key: shuffler.sample([*items, ("ant", box(7))], len(items) + 1)
        for key, items in shuffler.sample(list(images.items()), len(images))
    }
    with tempfile.TemporaryDirectory() as folder:
        first, second = coco(Path(folder) / "a", images), coco(Path(folder) / "b", mixed)
        five, one, again = (
            study(first, seed=seed, unit=unit),
            study(first, seed=seed, unit=unit, k_shot=1),
            study(second, seed=seed, unit=unit, novel=["ant", "cat"]),
        )
        assert (five.manifest["cat"], shots(five)) == (again.manifest["cat"], shots(again))
        assert set(shots(one)) <= set(shots(five))
        size = len(five.manifest["cat"]) if unit == "image" else len(set(shots(five)))
        assert size == min(5, sum(map(bool, counts)) if unit == "image" else sum(counts))


@pytest.mark.slow
def test_k_instances_are_exactly_k_and_distinct_for_any_seed(tmp_path):
    entry = coco(tmp_path, {key: [("cat", box(0)), ("cat", box(20))] for key in range(5)})
    assert {len(set(shots(study(entry, unit="instance", k_shot=10, seed=seed)))) for seed in range(100)} == {10}
    fives = [frozenset(shots(study(entry, unit="instance", seed=seed))) for seed in range(10)]
    assert {len(five) for five in fives} == {5} and len(set(fives)) > 5


@pytest.fixture
def entry(tmp_path):
    return coco(
        tmp_path,
        {key: [("cat", box(0)), ("cat", box(20)), ("dog", box(40))] for key in range(3)},
        categories=["cat", "dog", "dodo"],
    )


def test_too_few_gives_all_with_a_warning_and_none_an_error(entry):
    with pytest.warns(LitMMWarning, match="cat has only 3 images"):
        assert sorted(study(entry).manifest["cat"]) == ["0", "1", "2"]
    with pytest.raises(ConfigError, match=r"unknown category 'kat'\. Did you mean 'cat'"):
        study(entry, novel=["kat"])
    with pytest.raises(ConfigError, match=r"no object of the category 'dodo'.*dog"):
        study(entry, novel=["dodo"])


def test_the_coco_preset_is_the_60_20_split(data):
    found = study({"path": data / "coco/annotations/instances_train2017.json"}, novel=None, preset="coco", phase="base")
    assert (len(found.base), found.novel) == (60, PRESETS["coco"]) and len(found.novel) == 20


def test_several_entries_are_pooled_and_keys_name_them(tmp_path, entry):
    other = coco(tmp_path, {0: [("cat", box(0))]}, "other")
    fewshot = {"novel": ["cat"], "phase": "novel", "k_shot": 4}
    assert sorted(module(train={"a": entry, "b": other}, fewshot=fewshot).fewshot.manifest["cat"]) == [
        "a/0",
        "a/1",
        "a/2",
        "b/0",
    ]
    phased = {**entry, "phases": {"novel": other}}
    assert module(train={"a": phased}, fewshot=fewshot).fewshot.manifest == {"cat": ["0"]}


def test_the_written_manifest_is_plain_and_imports_with_its_instances(tmp_path, entry):
    fewshot = {"novel": ["cat"], "phase": "novel", "k_shot": 3, "unit": "instance"}
    first = module(train={"e": entry}, fewshot=fewshot, run_dir=tmp_path / "run").fewshot
    path = tmp_path / "run/novel_sample_dict.json"
    assert json.loads(path.read_text()) == first.manifest
    assert shots(study(entry, manifest=str(path), seed=1)) == shots(first)


def test_a_manifest_of_other_code_loads_and_a_missing_sample_is_named(tmp_path, entry):
    path = write_json(tmp_path / "theirs.json", {"cat": [2, "some/folder/instances0.jpg"]})
    assert study(entry, manifest=str(path)).manifest == {"cat": ["2", "0"]}
    write_json(path, {"cat": [2, 77]})
    with pytest.raises(DataError, match=r"theirs\.json: the sample '77' is not in the training data"):
        study(entry, manifest=str(path))


def test_published_split_files_give_k_shots_whatever_else_they_list(tmp_path, entry):
    content = {"images": [{"id": key} for key in range(8)], "annotations": [{"image_id": 1, "bbox": [20, 0, 10, 20]}]}
    write_json(tmp_path / "tfa/full_box_1shot_cat_trainval.json", content)
    assert shots(study(entry, manifest=str(tmp_path / "tfa"), k_shot=1)) == [("1", (20, 0, 30, 20))]
    (tmp_path / "tfa/box_3shot_cat_train.txt").write_text(
        "datasets/VOC2007/JPEGImages/0.jpg\ndatasets/VOC2007/JPEGImages/2.jpg\n"
    )
    assert sorted(key for key, _ in shots(study(entry, manifest=str(tmp_path / "tfa"), k_shot=3))) in (
        ["0", "0", "2"],
        ["0", "2", "2"],
    )


@pytest.mark.parametrize(
    ("preset", "novel", "base"),
    [
        ("dior5", "airport, chimney, dam, trainstation, windmill", "airplane"),
        ("dior5", "Airport, Chimney, Dam, Train station, Wind mill", "Airplane"),
        ("ruod", "corals, cuttlefish, jellyfish, turtle", "fish"),
        ("ruod", "coral, cuttlefish, jellyfish, turtle", "starfish"),
        ("exdark", "Bus, Dog, Motorbike, Table", "Bicycle"),
        ("exdark", "bus, dining table, dog, motorcycle", "bicycle"),
    ],
)
def test_a_preset_finds_its_categories_in_their_usual_spellings(tmp_path, preset, novel, base):
    entry = coco(tmp_path, {0: [(name, box(0)) for name in (*novel.split(", "), base)]})
    found = study(entry, novel=None, preset=preset, phase="base")
    assert (", ".join(found.novel), found.base) == (novel, (base,))

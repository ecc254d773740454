"""The task `episodes`. Pixels are checked against Pillow's reading of the files that the keys name."""

import json
import pickle
import re
import shutil
import statistics
import warnings
import zipfile
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from lit_mm import EpisodeAccuracy, Pipeline
from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.pipeline.pipeline import Process
from lit_mm.vision.image_cache import ImageCache
from tests.support import DATA, coco, command, dump, picture, unavailable, write_json

SMALL = {"task": "episodes", "size": 12, "n_way": 3, "k_shot": 2, "n_query": 2, "episodes": 10}
COLOURS = {"cat": (255, 0, 0), "dog": (0, 255, 0), "bus": (0, 0, 255), "car": (255, 255, 0)}


@pytest.fixture
def letters(tmp_path):
    """Two alphabets of four letters, each drawn six times."""
    for number in range(48):
        picture(tmp_path / f"letters/{'ab'[number // 24]}/{number // 6 % 4}/{number % 6}.png", (12, 12), number)
    return {"path": tmp_path / "letters", "format": {"name": "imagefolder", "paths": True}, **SMALL}


@pytest.fixture
def scenes(tmp_path):
    """Eight images. Each has a stripe in the colour of every category, with a box in it, and a tiny box of a cat."""
    objects = [(name, [16 * at + 3, 10, 16 * at + 13, 30]) for at, name in enumerate(COLOURS)]
    entry = coco(tmp_path, {key: [*objects, ("cat", [20, 0, 24, 4])] for key in range(8)})
    stripes = np.array([list(COLOURS.values())], np.uint8).repeat(16, axis=1).repeat(48, axis=0)
    for key in range(8):
        Image.fromarray(stripes).save(tmp_path / f"instances{key}.png")
    return {**entry, **SMALL}


def drawn(entry, count=10, **options):
    loader = Pipeline(train={"e": entry}, **{"num_workers": 0, "batch_size": 1, **options}).train_loader()
    return [loader.next_batch() for _ in range(count)]


def evaluated(entry, **options):
    return list(Pipeline(test={"e": entry}, num_workers=0, **options).eval_loaders("test")["e"])


def shown(batches):
    """The key, the way's name and the uint8 (H, W, C) pixels of every image."""
    for batch in batches:
        images = (torch.cat([batch.support, batch.query], 1) * 255).round().byte().permute(0, 1, 3, 4, 2).numpy()
        labels = torch.cat([batch.support_labels, batch.query_labels], 1).tolist()
        for row, keys in enumerate(batch.keys):
            for key, label, pixels in zip(keys, labels[row], images[row], strict=True):
                yield key.removeprefix("e/"), batch.categories[row][label], pixels


def contents(batches):
    return [(key, name, pixels.tobytes()) for key, name, pixels in shown(batches)]


def test_an_episode_has_k_support_and_q_query_images_of_each_of_n_ways(letters):
    batches = drawn(letters, batch_size=2)
    for batch in batches:
        assert batch.support.shape == batch.query.shape == (2, 6, 3, 12, 12) and batch.loss_terms() == 12
        assert batch.support_labels.tolist() == batch.query_labels.sort().values.tolist() == [[0, 0, 1, 1, 2, 2]] * 2
        assert [len(set(keys)) for keys in batch.keys] == [12, 12] and len(set(batch.categories[0])) == 3
        assert batch.keys[1] == batch.support_keys[1] + batch.query_keys[1]
    assert len({tuple(batch.query_labels[0].tolist()) for batch in batches}) > 5
    assert len({tuple(keys) for batch in batches for keys in batch.keys}) == 20  # The second epoch has new ones.
    for key, name, pixels in shown(batches):
        assert key.startswith(name) and np.array_equal(pixels, Image.open(letters["path"] / f"{key}.png"))


def test_turned_and_mirrored_copies_are_classes_whose_images_are_all_changed_alike(letters):
    names, options = set(), {"turned": True, "mirrored": True, "n_way": 20, "grey": True, "augment": ["flip"]}
    batches = drawn({**letters, **options}, 6)
    for key, name, pixels in shown(batches):
        turn = re.search(r"turned (\d+)", name)
        image = Image.open(letters["path"] / f"{key}.png").convert("L").rotate(int(turn[1]) if turn else 0)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if "mirrored" in name else image
        assert np.abs(pixels[..., 0].astype(int) - image).max() <= 1
        names.add(name.partition(" ")[2])
    assert len(names) == 8 and not any(set(batch.support_keys[0]) & set(batch.query_keys[0]) for batch in batches)


def test_augmentation_moves_training_images_only_and_alike_by_the_quick_way_and_the_general_one(letters):
    entry = {**letters, "size": 48, "fill": 255}
    general = ["affine", {"name": "resize", "factor": 1}]
    plain, quick, slow = (
        np.array([pixels for _, _, pixels in shown(drawn({**entry, "augment": augment}, 2))], int)
        for augment in (False, True, general)
    )
    assert np.abs(quick - slow)[:, 14:-14, 14:-14].max() <= 2 and np.abs(quick - plain).mean() > 10
    assert (quick == 255).all(-1).mean() > 0.02
    assert contents(evaluated({**entry, "augment": True})) == contents(evaluated(entry, seed=5))


def test_crops_show_their_category_and_support_and_query_share_no_image(scenes):
    batches = drawn(scenes, 30)
    assert {
        (name, *np.unique(pixels.reshape(-1, 3), axis=0).ravel().tolist()) for _, name, pixels in shown(batches)
    } == {(name, *colour) for name, colour in COLOURS.items()}
    assert not any(set(batch.support_keys[0]) & set(batch.query_keys[0]) for batch in batches)


def test_whole_images_are_those_of_one_category(tmp_path):
    box = [0, 0, 20, 20]
    images = {key: [("ab"[key % 2], box)] * 2 for key in range(8)} | {8: [("a", box), ("b", box)]}
    with pytest.warns(LitMMWarning, match="1 images have several categories.*The first is 8"):
        batches = drawn({**coco(tmp_path, images, size=(24, 24)), **SMALL, "n_way": 2, "size": 24, "crop": False})
    for key, _, pixels in shown(batches):
        assert key != "8" and np.array_equal(pixels, Image.open(tmp_path / f"instances{key}.png"))


def test_ways_come_from_one_group(letters, scenes, tmp_path):
    def groups(entry, within):
        return {frozenset(batch.categories[0]) for batch in drawn({**entry, "within": within}, 20)}

    assert groups({**letters, "n_way": 4}, "folder") == {frozenset(f"{a}/{n}" for n in range(4)) for a in "ab"}
    pairs, scenes = {frozenset({"cat", "dog"}), frozenset({"bus", "car"})}, {**scenes, "n_way": 2}
    assert groups(scenes, {"pets": ["cat", "dog"], "traffic": ["bus", "car"]}) == pairs
    content = json.loads((tmp_path / "instances.json").read_text())
    for category in content["categories"]:
        category["supercategory"] = "animal" if category["name"] in ("cat", "dog") else "vehicle"
    write_json(tmp_path / "instances.json", content)
    assert groups(scenes, "supercategory") == pairs
    for image in content["images"]:
        image["site"] = image["id"] % 2
    write_json(tmp_path / "instances.json", content)
    batches = drawn({**scenes, "within": "site", "ignore": "supercategory"})
    assert {frozenset(int(key[-1]) % 2 for key in batch.keys[0]) for batch in batches} == set(
        map(frozenset, [[0], [1]])
    )


def test_the_stream_is_the_same_after_a_resume_with_workers_on_two_ranks_and_without_the_cache(letters, tmp_path):
    entry = {**letters, "augment": True, "turned": True}
    whole = drawn(entry, 7, batch_size=2)
    stopped = Pipeline(train={"e": entry}, batch_size=2, num_workers=2)
    first = list(islice(stopped.train_loader(), 3))
    state = stopped.state_dict()
    stopped.close()
    assert contents(first) == contents(whole[:3])
    moved, loaders = {**entry, "path": shutil.copytree(entry["path"], tmp_path / "moved"), "cache_mb": 0}, []
    for rank in (0, 1):
        resumed = Pipeline(train={"e": moved}, batch_size=1, num_workers=0)
        resumed.load_state_dict(state)
        loaders.append(resumed.train_loader(process=Process(rank, 2)))
    assert contents([loader.next_batch() for _ in range(4) for loader in loaders]) == contents(whole[3:])
    assert contents(drawn(entry, 1, batch_size=2, seed=1)) != contents(whole[:1])
    changed = Pipeline(train={"e": {**entry, "n_way": 2}}, batch_size=2, num_workers=0)
    changed.load_state_dict(state)
    with pytest.raises(ConfigError, match=r"an epoch of train\.e was 10 episodes of 3 ways"):
        changed.train_loader()


def test_ranks_score_each_episode_once_with_the_interval_over_episodes(letters):
    pipeline, rng = Pipeline(test={"e": letters}, num_workers=0), torch.Generator().manual_seed(0)
    batches = [batch for rank in (0, 1) for batch in pipeline.eval_loaders("test", Process(rank, 2))["e"]]
    assert sorted(key for batch in batches for key in batch.episodes) == [f"e/episode{n}" for n in range(10)]
    assert [batch.weight for batch in batches] == [1, 1, 1, 0]
    metrics, accuracies = pipeline.metrics("e"), []
    for batch in batches:
        logits = torch.randn(*batch.query_labels.shape, 3, generator=rng)
        metrics.update(logits, batch)
        accuracies += (logits.argmax(-1) == batch.query_labels).double().mean(1).tolist() * batch.weight
    expected = {"accuracy": statistics.mean(accuracies), "accuracy_ci95": 1.96 * statistics.stdev(accuracies) / 10**0.5}
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(expected)
    with pytest.raises(ConfigError, match=r"the predictions have the shape \(24, 3\)"):
        EpisodeAccuracy().update(torch.zeros(24, 3), batches[0])


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")  # It tests on its training images.
def test_a_study_trains_on_base_categories_then_on_its_shots_and_tests_on_novel_ones(scenes):
    entry, split = {**scenes, "n_way": 2, "overlap": "keep"}, {"novel": ["cat", "dog"], "novel_in_base": "black_out"}
    assert {name for _, name, _ in shown(drawn(entry, fewshot=split))} == {"bus", "car"}
    novel = {**split, "phase": "novel", "k_shot": 5, "unit": "image"}
    pipeline = Pipeline(train={"e": entry}, test={"e": entry}, fewshot=novel, num_workers=0)
    used = {(name, key) for key, name, _ in shown(pipeline.train_loader())}
    assert {name for _, name, _ in shown(pipeline.eval_loaders("test")["e"])} == {"cat", "dog"}
    assert used == {(name, key) for name, keys in pipeline.fewshot.manifest.items() for key in keys}
    for names in (["bus", "car"], ["bus", "cat", "dog"], sorted(COLOURS)):
        test = {"e": {**entry, "categories": names}}
        untrained = Pipeline(train={"e": entry}, test=test, fewshot={**novel, "k_shot": 0}, num_workers=0)
        assert {name for _, name, _ in shown(untrained.eval_loaders("test")["e"])} == set(names)


def test_entries_over_one_folder_overlap_only_in_the_categories_that_both_show(letters):
    def open_with(*val):
        entry = {**letters, "n_way": 2}
        train, val = ({"e": {**entry, "categories": names}} for names in (["a/0", "a/1"], val))
        Pipeline(train=train, val=val, num_workers=0).train_loader()

    with warnings.catch_warnings():
        warnings.simplefilter("error", LitMMWarning)
        open_with("b/0", "b/1")
    with pytest.raises(ConfigError, match=r"6 samples.*also in val\.e"):
        open_with("b/0", "a/1")


@pytest.mark.parametrize("change", [{"categories": ["cat", "dog", "bus"]}, {"min_side": 2}])
def test_a_resume_refuses_other_episodes_of_the_same_images(scenes, change):
    entry = {**scenes, "categories": ["cat", "dog", "car"]}
    stopped, changed = (Pipeline(train={"e": {**entry, **more}}, num_workers=0) for more in ({}, change))
    stopped.train_loader().next_batch()
    changed.load_state_dict(stopped.state_dict())
    with pytest.raises(ConfigError, match=r"an epoch of train\.e was"):
        changed.train_loader()


def test_a_broken_image_gives_way_to_another_and_is_reported_once(letters):
    (letters["path"] / "a/0/0.png").write_bytes(b"")
    with pytest.warns(LitMMWarning, match=r"train\.e/a/0/0: the image .* is empty") as caught:
        batches = drawn(letters, 30)
    counts = Counter(key for key, _, _ in shown(batches))
    assert len(caught) == 1 and "a/0/0" not in counts and len(counts) == 47 and counts.total() == 360


def test_the_cache_makes_an_image_once_and_stays_within_its_limit():
    made = []

    def make(number):
        made.append(number)
        return np.full((4, 4, 3), number, np.uint8)

    cache = ImageCache(np.array([7, 3, 9]), (4, 4), limit=100)
    for number in (3, 7, 9, 3, 7, 9):
        image = cache.get(number, make)
        assert (image == number).all()
        image += 1
    assert made == [3, 7, 9, 9] and (pickle.loads(pickle.dumps(cache)).get(3, make) == 3).all()


def test_what_one_evaluations_workers_decoded_serves_the_next(letters):
    loader = Pipeline(val={"e": letters}, num_workers=1, multiprocessing_context="fork").eval_loaders()["e"]
    first = contents(loader)
    shutil.rmtree(letters["path"])
    assert contents(loader) == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_way": 9}, "needs 9 classes with 4 images each.*the data has 8.*lower n_way to 8"),
        ({"k_shot": 5}, r"with 7 images each.*has 0.*lower k_shot \+ n_query to 6"),
        ({"n_way": 5, "within": "folder"}, "the largest group has 4.*remove `within`"),
        ({"within": "folder", "format": {"name": "imagefolder", "paths": False}}, "needs categories that are paths"),
        ({"within": "alphabet"}, "unknown field 'alphabet'"),
        ({"within": {"x": ["a/9"]}}, "unknown category 'a/9'"),
        ({"within": ["a"]}, "within must be"),
        ({"max_tiles": 2}, "`max_tiles` has no effect on episode batches"),
        ({"template": "chatml"}, "`template` has no effect"),
        ({"n_way": 1}, "n_way must be a whole number of at least 2"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_fix(letters, options, message):
    with pytest.raises(ConfigError, match=rf"train\.e: .*{message}"):
        Pipeline(train={"e": {**letters, **options}})


def test_categories_and_groups_that_are_too_small_are_named_and_left_out(letters):
    for number in range(3):
        (letters["path"] / f"a/0/{number}.png").unlink()
    with pytest.warns(LitMMWarning) as caught:
        batches = drawn({**letters, "n_way": 4, "within": "folder"})
    assert [str(item.message).rpartition(": ")[2] for item in caught] == ["a/0.", "a."]
    assert {name[0] for _, name, _ in shown(batches)} == {"b"}


def listed(tmp_path, *episodes, version=1):
    """Each episode is its support and its query, as strings of images whose first folder is their category."""
    sides = [
        {
            side: [{"image": f"letters/a/{name}.png", "category": name[0]} for name in names.split()]
            for side, names in zip(("support", "query"), episode, strict=True)
        }
        for episode in episodes
    ]
    return {"path": write_json(tmp_path / "fixed.json", {"version": version, "episodes": sides}), "size": 12}


def test_fixed_episodes_are_as_their_file_lists_them(letters, tmp_path):
    entry = listed(tmp_path, ("2/0 1/0 2/1 1/1", "1/2 1/3 2/2"), ("0/0 0/1 3/0 3/1", "3/5 0/2 0/3"))
    (batch,) = evaluated(entry)
    assert batch.categories == [["2", "1"], ["0", "3"]] and batch.query_labels.tolist() == [[1, 1, 0], [1, 0, 0]]
    files = "2/0 2/1 1/0 1/1 1/2 1/3 2/2 0/0 0/1 3/0 3/1 3/5 0/2 0/3"
    for name, (_, _, pixels) in zip(files.split(), shown([batch]), strict=True):
        assert np.array_equal(pixels, Image.open(tmp_path / f"letters/a/{name}.png"))
    assert evaluated({**entry, "episodes": 1})[0].episodes == ["e/fixed1"]
    assert dump(entry["path"])[4]["episode"] == {"id": "fixed1", "side": "query"}
    (tmp_path / "letters/a/1/2.png").write_bytes(b"")
    with pytest.warns(LitMMWarning, match=r"test\.e/fixed1: the image .* is empty"):
        assert evaluated(entry)[0].episodes == ["e/fixed2"]


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ([("0/0 1/0", "0/0")], {}, "is in both its support and its query"),
        ([("0/0 1/0", "1/1"), ("", "")], {}, "episode 2: its support is empty"),
        ([("0/0 1/0", "2/0")], {}, "the query's category '2' is not in the support"),
        ([("0/0 0/1 1/0", "1/1")], {}, "equally many support images"),
        ([("0/0 1/0", "1/1"), ("0/0 1/0 2/0", "1/1")], {}, "episode fixed2 has 3 ways"),
        ([("0/0 1/0", "1/1")], {"n_way": 5}, "n_way is 5, and the fixed episodes have 2"),
        ([("0/0 1/0", "1/1")], {"turned": True}, "`turned` has no effect"),
        ([("0/0 1/0", "1/1")], {"limit": 2}, "leaves only a part of it"),
        ([("0/0 1/0", "1/1")], {"version": 2}, "version 2, not 1. Upgrade"),
    ],
)
def test_faulty_fixed_episodes_are_refused(letters, tmp_path, episodes, options, message):
    options = dict(options)
    with pytest.raises((ConfigError, DataError), match=message):
        evaluated({**listed(tmp_path, *episodes, version=options.pop("version", 1)), **options})


@pytest.mark.slow
def test_omniglots_runs_are_its_400_trials():
    if not (path := DATA / "omniglot/all_runs.zip").exists():
        unavailable(f"{path} is missing")
    with zipfile.ZipFile(path) as runs:
        lines = [line for n in range(1, 21) for line in runs.read(f"run{n:02}/class_labels.txt").decode().splitlines()]
    (batch,) = evaluated({"path": path, "size": 28}, batch_size=20)
    assert batch.support.shape == batch.query.shape == (20, 20, 3, 28, 28)
    assert lines == [
        f"{key[2:]}.png {support[label][2:]}.png"
        for support, query, labels in zip(batch.support_keys, batch.query_keys, batch.query_labels, strict=True)
        for key, label in zip(query, labels, strict=True)
    ]


def test_check_and_preview_take_episodes(scenes, tmp_path):
    overrides = "data=custom", *(f"+data.train.e.{name}={value}" for name, value in scenes.items())
    assert "Checked 8 samples: 0 faults" in command("check", *overrides)
    command("preview", *overrides, f"out={tmp_path / 'page.html'}")
    page = (tmp_path / "page.html").read_text()
    assert "<h3>e/episode9</h3>" in page and "Support, then query" in page

import re
import shutil

import pytest
import torch

from lit_mm.errors import ConfigError
from lit_mm.runtime.seeding import generator
from lit_mm.samples import ImageRef
from lit_mm.vision import image_cache
from tests.support import answers, batches, coco, dump, keys_of, module, planned

pytestmark = pytest.mark.filterwarnings("ignore:.*(has only|no area|shares)")
A, B, C = [0, 0, 16, 16], [24, 0, 40, 16], [44, 28, 60, 44]


@pytest.fixture(params=[pytest.param("bccd", marks=pytest.mark.slow), "coco"])
def real(request, data):
    if request.param == "bccd":
        return {"path": data / "bccd", "split": "train"}, {"path": data / "bccd", "split": "test"}, ["Platelets"]
    train, test = ({"path": data / f"coco/annotations/instances_{split}2017.json"} for split in ("train", "val"))
    return train, test, ["bottle", "chair", "person"]


@pytest.mark.parametrize("policy", ["drop_annotation", "drop_image", "black_out"])
def test_no_novel_annotation_reaches_a_base_batch(real, policy):
    train, test, novel = real
    tasks = {task: {**train, "task": task} for task in ("detection", "reg", "fewshot_detection")}
    data = module(
        train=tasks,
        val={"v": {**test, "limit": 12}},
        fewshot={"novel": novel, "novel_in_base": policy},
        max_length=4096,
    )
    rows = list(answers(data, [*batches(data, 25), *data.val_dataloader()[0]]))
    assert not [row for row in rows if re.search(rf"(?<!hair )\b({'|'.join(novel)})\b", row[1] + row[2])]
    assert sum("[" in answer for _, _, answer in rows) > 20 and not set(novel) & set(data.fewshot.references)
    samples = dump(train["path"], *(["--split", "train"] if "split" in train else []))
    holding = {s["key"] for s in samples if any(o["category"] in novel for o in s.get("objects", []))}
    assert bool({key.split("/")[1] for key, _, _ in rows if key[0] != "v"} & holding) == (policy != "drop_image")


@pytest.mark.slow
def test_novel_references_are_shots_and_no_test_image_is_one(real):
    train, test, novel = real
    entries = [{"e": {**entry, "task": "fewshot_detection", "n_references": 2}} for entry in (train, test)]
    data = module(
        train=entries[0],
        test=entries[1],
        fewshot={"novel": novel, "phase": "novel", "k_shot": 3, "balanced": True},
        max_length=4096,
    )
    manifest, cropped = data.fewshot.manifest, []
    assert all({item.key for item in data.fewshot.references[name]} <= set(manifest[name]) for name in novel)
    for entry in (data.pipeline.entries[stage]["e"] for stage in ("train", "test")):
        for number in range(len(entry.dataset)):
            cropped += [
                (p.picture.crop.category, p.picture.image.path)
                for p in planned(entry, number).plan.pictures
                if p.picture.crop
            ]
    tested = {target.image for batch in data.test_dataloader()[0] for target in batch.targets}
    shown = [(name, path) for name, path in cropped if name in novel]
    assert shown and all(any(path.endswith(f"{key}.jpg") for key in manifest[name]) for name, path in shown)
    assert not {path for _, path in cropped} & tested
    assert {key[2:] for key in keys_of(data.train_dataloader())} == {key for keys in manifest.values() for key in keys}


def test_the_audit_finds_a_renamed_test_image_and_bars_it_as_a_reference(tmp_path, capsys):
    train = coco(tmp_path, {1: [("cat", A), ("dog", B), ("dog", C)], 2: [("cat", A)], 3: [("dog", A)]})
    shutil.copy(tmp_path / "instances2.png", tmp_path / "test9.png")
    data = module(train={"e": train}, test={"t": coco(tmp_path, {9: [("cat", A)]}, "test")}, fewshot={"novel": ["dog"]})
    shown = capsys.readouterr().out
    assert re.search(r"cat +base +2 +2 +0 +1", shown) and "2 novel instances lie in 1 base images" in shown
    assert re.search(r"1 training images are also.*\n.*instances2.png = .*test9.png", shown)
    assert [item.key for item in data.fewshot.references["cat"]] == ["1"]


def test_black_out_paints_novel_objects(tmp_path):
    entry = coco(tmp_path, {1: [("cat", A), ("dog", [24, 0, 48, 48])]}, size=(48, 48))
    (batch,) = batches(module(train={"e": entry}, fewshot={"novel": ["dog"], "novel_in_base": "black_out"}), 1)
    assert batch.images[..., 24:].max() == 0 and batch.images[..., :24].float().mean() > 30


@pytest.mark.parametrize(("extra", "ending"), [("no_loss", r"\d$"), ("black_out", r"\]<\|im_end\|>$")])
def test_no_answer_denies_an_object_that_is_no_shot(tmp_path, extra, ending):
    entry = coco(tmp_path, {1: [("cat", A), ("cat", B)]}, categories=["cat"])
    data = module(
        train={"e": entry},
        fewshot={"novel": ["cat"], "phase": "novel", "k_shot": 1, "unit": "instance", "extra_objects": extra},
    )
    found = batches(data, 3)
    assert all(re.search(ending, answer) and ";" not in answer for _, _, answer in answers(data, found))
    assert bool((found[0].images[0].sum(dim=0) == 0).sum() > 50) == (extra == "black_out")


def test_a_draw_avoids_the_query_image_unless_it_is_the_only_shot(tmp_path):
    entry = coco(
        tmp_path, {1: [("cat", A), ("dog", B), ("dog", [0, 30, 3, 33]), ("ant", [9, 30, 11, 32])], 2: [("cat", A)]}
    )
    data = module(train={"e": {**entry, "task": "fewshot_classification"}}, fewshot={"base": ["cat", "dog", "ant"]})
    table, query = data.fewshot.references, ImageRef(str(tmp_path / "instances1.png"))
    assert {table.draw("cat", 1, generator(n), query)[0].key for n in range(20)} == {"2"}
    assert [[item.box for item in table.draw(name, 5, generator(0), query)] for name in ("dog", "ant")] == [
        [tuple(B)],
        [(9, 30, 11, 32)],
    ]
    for images in batches(data, 5)[0].images.split(4):
        assert not any(torch.equal(reference, images[3]) for reference in images[:3])


@pytest.mark.slow
def test_episodes_label_their_crops_truly_and_queries_do_not_depend_on_k(demo):
    entries = [
        {
            "e": {
                "path": demo / f"instances_{split}.json",
                "task": "fewshot_classification",
                "n_way": 3,
                "anonymous": True,
            }
        }
        for split in ("train", "val")
    ]
    seen = []
    for k in (1, 5):
        data = module(
            train=entries[0],
            test=entries[1],
            fewshot={"novel": ["red circle", "blue square", "cyan circle"], "phase": "novel", "k_shot": k},
        )
        entry, labels = data.pipeline.entries["test"]["e"], []
        for number in range(len(entry.dataset)):
            episode = planned(entry, number)
            *references, _, query = episode.conversation.turns[0].parts
            shown = {
                label.strip(): picture.crop.category
                for label, picture in zip(references[0::2], references[1::2], strict=True)
            }
            answer = episode.plan.answer
            assert sorted(shown) == ["A", "B", "C"] and shown[answer] == query.crop.category
            labels.append((query.crop, answer))
        seen.append(labels)
        assert {target.group for batch in data.test_dataloader()[0] for target in batch.targets} == {"base", "novel"}
    assert seen[0] == seen[1] and {label for _, label in seen[0]} == set("ABC")


def test_an_episode_that_cannot_fit_fails_at_set_up_with_the_length_it_needs(tmp_path):
    train = {
        "e": {
            **coco(tmp_path, {n: [("cat", A), ("dog", B)] for n in range(4)}),
            "task": "fewshot_classification",
            "n_references": 3,
        }
    }
    with pytest.raises(ConfigError, match=r"train\.e: 4 of the 4 .* max_length=\d+.* lower n_references") as error:
        module(train=train, max_length=30)
    assert not batches(module(train=train, max_length=int(re.search(r"=(\d+)", str(error.value))[1])), 1)[0].truncated


def test_max_inference_size_caps_each_category_and_counts_an_image_once(tmp_path):
    test = coco(tmp_path, {n: [("cat", A), *[("dog", B)] * (n < 2)] for n in range(20)}, "test")
    data = module(
        train={"e": coco(tmp_path, {1: [("cat", A), ("dog", B)]})},
        test={"t": test},
        fewshot={"novel": ["dog"], "phase": "novel", "max_inference_size": 3},
    )
    keys = keys_of(data.test_dataloader()[0])
    assert {"t/0", "t/1"} <= set(keys) and 3 <= len(keys) == len(set(keys)) <= 5


def test_a_cached_crop_is_the_crop_and_is_not_decoded_again(tmp_path, monkeypatch):
    train = {"e": {**coco(tmp_path, {n: [("cat", A)] for n in range(2)}, size=(400, 300)), "task": "fewshot_detection"}}
    (first,) = batches(module(train=train), 1)
    monkeypatch.setattr(image_cache, "load", None)
    assert torch.equal(batches(module(train=train), 1)[0].images, first.images)

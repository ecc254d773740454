"""Which samples each stage gets: a dataset's own splits, the holdout, and what training shares with evaluation."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

from lit_mm import Pipeline
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.fewshot import kinship
from lit_mm.sources.images import original_of
from tests.sources.loopback import files_of, serving
from tests.support import chat, coco, keys_of, picture, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
SPLITS = {"train": range(6), "val": range(6, 9), "test": range(9, 11)}
BOX = [0, 0, 20, 20]


def pipeline(**entries):
    return Pipeline(processor="tiny", num_workers=0, **entries)


def samples(data, stage, name="e"):
    dataset = data.datasets[stage][name]
    return [dataset.index[row] for row in dataset.rows.tolist()]


def images(data, stage, name="e"):
    return {sample.image.name for sample in samples(data, stage, name)}


def described(folder, file, names, **keys):
    """An entry that captions these images. Those that do not exist yet are drawn, each another picture."""
    for name in names:
        if not (folder / name).exists():
            picture(folder / name, seed=list(name.encode()))
    return {"path": write_json(folder / file, [{"image": name, "caption": "a"} for name in names]), **keys}


def numbered(numbers, prefix=""):
    return [f"{prefix}{number}.png" for number in numbers]


def embedded(folder, file, numbers):
    rows = [
        {"image": {"bytes": picture(folder.parent / "drawn.png", seed=n).read_bytes()}, "caption": str(n)}
        for n in numbers
    ]
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / file)
    return folder / file


def class_folders(root):
    for split, folder in (("train", "train"), ("val", "valid"), ("test", "test")):
        for n in SPLITS[split]:
            picture(root / folder / f"class{n % 2}/{n}.png", seed=n)


def files(root):
    for split, name in (("train", "data"), ("val", "eval"), ("test", "test")):
        described(root, f"{name}.jsonl", numbered(SPLITS[split], "images/"))


def field(root):
    spelt = {"train": "Train", "val": "validation", "test": "test"}
    records = [
        {"image": picture(root / f"{n}.png", seed=n).name, "caption": "a", "split": spelt[split]}
        for split, numbers in SPLITS.items()
        for n in numbers
    ]
    return write_json(root / "all.json", records)


def named_records(root, key, names):
    return [
        {"image": picture(root / f"{n}.png", seed=n).name, "caption": "a"} | ({key: name} if name else {})
        for name, numbers in zip(names, SPLITS.values(), strict=True)
        for n in numbers
    ]


def field_of_some(root):
    return write_json(root / "all.json", named_records(root, "split", [None, "VALIDATE", "testA"]))


def chats_with_a_field_of_some(root):
    records = named_records(root, "split", ["train", "val", "test"])
    del records[0]["split"]
    chats = [chat("<image>?", record.pop("caption"), **record) for record in records]
    return write_json(root / "all.json", chats)


def other_field(root):
    return write_json(root / "all.json", named_records(root, "subset", ["training", "dev", "testing"]))


def field_of_another_meaning(root):
    records = named_records(root, "split", ["easy", "hard", "hard"])
    for name, numbers in zip(("train_val", "myHoldout", "test-dev"), SPLITS.values(), strict=True):
        write_json(root / f"{name}.json", [records[n] for n in numbers])


def one_metadata_file(root):
    described(root, "metadata.jsonl", [f"{split}/{n}.png" for split, numbers in SPLITS.items() for n in numbers])


def coco_field(root):
    listed = [
        {"id": n, "file_name": record["image"], "split": record["split"]}
        for n, record in enumerate(named_records(root, "split", SPLITS))
    ]
    boxes = [{"image_id": image["id"], "category_id": 1, "bbox": BOX} for image in listed]
    return write_json(root / "a.json", {"images": listed, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]})


def voc_years(root):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for split, numbers in SPLITS.items():
        for n in numbers:
            year = root / ("VOC2012" if n % 2 and split != "test" else "VOC2007")
            picture(year / f"JPEGImages/{n}.jpg", seed=n)
            for folder in ("Annotations", "ImageSets/Main"):
                (year / folder).mkdir(parents=True, exist_ok=True)
            (year / f"Annotations/{n}.xml").write_text(f"<annotation><object><name>a</name>{box}</object></annotation>")
            with open(year / f"ImageSets/Main/{split}.txt", "a") as listing:
                print(n, file=listing)


def yolo(root, lists=False):
    for split, folder in (("train", "train"), ("val", "valid"), ("test", "test")):
        home = root if lists else root / folder
        (home / "labels").mkdir(parents=True, exist_ok=True)
        for n in SPLITS[split]:
            picture(home / f"images/{n}.png", seed=n)
            (home / f"labels/{n}.txt").write_text("0 0.5 0.5 0.5 0.5")
        if lists:
            (root / f"{folder}.txt").write_text("\n".join(numbered(SPLITS[split], "./images/")))
    if lists:
        (root / "classes.txt").write_text("cat")
    else:
        (root / "data.yaml").write_text("train: ../train/images\nval: valid/images\ntest: test/images\nnames: [cat]")


def darknet(root):
    yolo(root, lists=True)


def zipped(root):
    yolo(root)
    return shutil.make_archive(root.parent / "export", "zip", root)


def dataset_dict(root):
    from datasets import Dataset, DatasetDict

    def rows(numbers):
        return Dataset.from_list([{"image": str(picture(root / f"{n}.png", seed=n)), "caption": "a"} for n in numbers])

    return DatasetDict(train=rows(SPLITS["train"]), validation=rows(SPLITS["val"]), test=rows(SPLITS["test"]))


def numbers_in(data, stage):
    return sorted(int(Path(sample.image.path).stem) for sample in samples(data, stage))


@pytest.mark.parametrize(
    "write",
    [
        *(class_folders, files, field, field_of_some, chats_with_a_field_of_some, other_field),
        *(field_of_another_meaning, one_metadata_file, coco_field, voc_years, yolo, darknet, zipped, dataset_dict),
    ],
)
def test_a_datasets_own_splits_go_to_their_stages(tmp_path, write):
    entry = {"e": {"path": write(tmp_path / "set") or tmp_path / "set"}}
    for data in (pipeline(train=entry), pipeline(train=entry, val=entry, test=entry)):
        assert {stage: numbers_in(data, stage) for stage in SPLITS} == {s: list(n) for s, n in SPLITS.items()}


def test_the_published_splits_of_voc_and_coco_are_honoured(data):
    opened = pipeline(train={"e": {"path": data / "bccd"}})
    for stage in ("val", "test"):
        listed = (data / f"bccd/ImageSets/Main/{stage}.txt").read_text().split()
        assert sorted(Path(name).stem for name in images(opened, stage)) == sorted(listed)
    opened = pipeline(train={"e": {"path": data / "coco", "task": "caption"}})
    for stage in ("train", "val"):
        assert images(opened, stage) == {path.name for path in (data / f"coco/{stage}2017").iterdir()}
    assert not opened.names("test")


def test_what_the_user_gives_outranks_the_datasets_splits(tmp_path):
    class_folders(root := tmp_path / "set")

    def sizes(keys, **stages):
        found = pipeline(train={"e": {"path": root, **keys}}, **stages).datasets
        return {dataset.label: len(dataset) for named in found.values() for dataset in named.values()}

    own = {"own": described(tmp_path, "own.json", ["x.png"])}
    assert sizes({}, val=own) == {"train.e": 6, "val.own": 1, "test.e": 2}
    assert sizes({"holdout": 2}, test={"e": None}) == {"train.e": 4, "val.e": 2}
    assert sizes({"limit": 2}) == {"train.e": 2, "val.e": 2, "test.e": 2}
    assert sizes({"split": "train"}) == {"train.e": 6}
    assert sizes({"split": "all"}) == {"train.e": 11}
    assert sizes({"exclude": ["train/class0/0", "e/valid/class1/7"]}) == {"train.e": 5, "val.e": 2, "test.e": 2}
    picture(root / "extra/class0/x.png", seed=99)
    with pytest.warns(LitMMWarning, match="not used: the splits extra"):
        assert sizes({})["train.e"] == 6
    shutil.rmtree(root / "extra")
    shutil.rmtree(root / "train")
    with pytest.raises(ConfigError, match="has the splits test, val"):
        sizes({})


@pytest.mark.parametrize("answer", [{}, {"answer": ""}])
def test_a_test_split_without_answers_is_left_out(tmp_path, answer):
    for split, said in (("train", {"answer": "a"}), ("test", answer)):
        name = picture(tmp_path / f"images/{len(split)}.png", seed=len(split)).name
        write_json(tmp_path / f"{split}.json", [{"image": name, "question": "?", **said}])
    with pytest.warns(LitMMWarning, match="the split test of train.e is left out"):
        data = pipeline(train={"e": tmp_path})
    assert images(data, "train") == {"5.png"} and not data.names("test")


def test_names_that_only_sound_like_splits_divide_nothing(tmp_path):
    for n, name in enumerate(["bus/1", "bus/test_2", "car/3", "car/4", "car/5", "train/6"]):
        picture(tmp_path / f"vehicles/{name}.png", seed=n)
    assert len(images(pipeline(train={"e": tmp_path / "vehicles"}), "train")) == 6
    for n, name in enumerate(["beaker/1", "test_tube/2", "test_tube/3"]):
        picture(tmp_path / f"glass/{name}.png", seed=n)
    assert len(images(pipeline(train={"e": tmp_path / "glass"}), "train")) == 3
    yolo(root := tmp_path / "yolo")
    (root / "data.yaml").write_text("train: train/images\nval: train/images\nnames: [cat]")
    assert not pipeline(train={"e": root}).names("val")


def test_a_field_that_names_no_split_gives_none(tmp_path):
    path = write_json(tmp_path / "a.json", named_records(tmp_path, "dataset", ["coco", "gqa", "gqa"]))
    assert len(images(pipeline(train={"e": path}), "train")) == 11
    with pytest.raises(ConfigError, match="It has no splits"):
        pipeline(train={"e": {"path": path, "split": "train"}})


def test_a_disease_is_no_rotation():
    assert original_of("black_rot_12.jpg") != original_of("black_rot_13.jpg")
    assert original_of("leaf7_rot_12.jpg") == original_of("leaf7.jpg")


def test_a_patient_who_is_tested_leaves_training_though_only_the_train_entry_groups(tmp_path):
    records = [{"image": picture(tmp_path / f"{n}.png", seed=n).name, "caption": "a", "who": n // 2} for n in range(12)]
    train = {"path": write_json(tmp_path / "a.json", records[:11]), "holdout": 1, "group_by": "who", "overlap": "drop"}
    test = {"t": write_json(tmp_path / "b.json", records[11:]), "other": described(tmp_path, "c.json", ["x.png"])}
    data = pipeline(train={"e": train}, test=test)
    assert len(numbers_in(data, "val")) == 2
    assert sorted(numbers_in(data, "train") + numbers_in(data, "val")) == list(range(10))


@pytest.mark.parametrize(
    ("folders", "held"),
    [
        (["a"], ["a/10.png", "a/13.png", "a/2.png", "a/7.png"]),
        (["a", "b"], ["a/2.png", "a/8.png", "b/0.png", "b/1.png"]),
    ],
)
def test_an_earlier_state_keeps_its_holdout(tmp_path, folders, held):
    """`held` is what release 0.2.0 holds out."""
    names = [f"{folders[n % len(folders)]}/{n // len(folders)}.png" for n in range(20)]
    entries = {"e": described(tmp_path, "a.json", names, holdout=4)}
    data, later = pipeline(train=entries), pipeline(train=entries)
    assert sorted(images(data, "val")) != held
    data.load_state_dict({name: data.state_dict()[name] for name in ("version", "stream", "fewshot", "family")})
    later.load_state_dict(data.state_dict())
    assert sorted(images(data, "val")) == sorted(images(later, "val")) == held


@pytest.mark.parametrize(
    "sibling", ["a/cat_jpg.rf.9f3c.jpg", "train/a/cat_png.rf.01.jpg", "a/cat_aug_2.png", "a/cat - Copy (2).png"]
)
def test_siblings_have_one_original(sibling):
    assert original_of(sibling) == original_of("a/cat.jpg") != original_of("a/cat_2.jpg")


@pytest.mark.parametrize("kind", ["siblings", "bytes", "near copies"])
def test_the_holdout_keeps_the_versions_of_a_picture_together(tmp_path, kind):
    names = {}
    for n in range(24):
        first = f"{n}_jpg.rf.a{n}.png" if kind == "siblings" else f"{n}.png"
        second = {"siblings": f"{n}_jpg.rf.b{n}.png", "bytes": f"x{n * 7}.png", "near copies": f"x{n * 7}.jpg"}[kind]
        names |= {first: n, second: n}
        picture(tmp_path / first, (96, 72), n)
        if kind == "bytes":
            shutil.copy(tmp_path / first, tmp_path / second)
        elif kind == "near copies":
            Image.open(tmp_path / first).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / second, quality=95)
    data = pipeline(train={"e": described(tmp_path, "a.json", names, holdout=12)})
    trained, held = ([names[name] for name in images(data, stage)] for stage in ("train", "val"))
    assert (len(trained), len(held), len(set(held))) == (36, 12, 6)


def test_one_holdout_serves_all_entries_over_the_same_images(tmp_path):
    names = numbered(range(40), "images/")
    train = {
        "e": described(tmp_path, "a.json", names, holdout=12),
        "twice": described(tmp_path, "b.json", 2 * numbered(range(40), "./images/"), holdout=12),
        "plain": described(tmp_path, "c.json", names),
    }
    data = pipeline(train=train)

    def paths(stage, *entries):
        return {sample.image.path for name in entries for sample in samples(data, stage, name)}

    assert len(paths("val", "e")) == 12 and paths("val", "twice") == paths("val", "e")
    assert len(paths("train", *train)) == 28 and paths("train", *train).isdisjoint(paths("val", "e", "twice"))
    assert data.train_loader().next_batch().keys


@pytest.mark.parametrize("seed", range(3))
def test_a_held_out_share_stays_as_data_is_added_and_shuffled(tmp_path, seed):
    rng, names = random.Random(seed), numbered(range(30), "a/")
    before = images(pipeline(train={"e": described(tmp_path, "a.json", names, holdout=0.3)}), "val")
    copies = [shutil.copy(tmp_path / name, tmp_path / f"a/new{name[2:]}") for name in rng.sample(names, 10)]
    more = [*names, *numbered(rng.sample(range(30), 5), "b/"), *(f"a/{Path(copy).name}" for copy in copies)]
    rng.shuffle(more)
    after = images(pipeline(train={"e": described(tmp_path, "a.json", more, holdout=0.3)}), "val")
    assert len(before) > 3 and after & set(names) == before


def test_pages_of_one_form_are_no_copies_of_each_other(tmp_path):
    for n in range(6):
        page = Image.new("L", (600, 800), "white")
        pen = ImageDraw.Draw(page)
        pen.multiline_text((40, 40), "INVOICE\n\nItem   Count   Price\n\n\nTotal", font_size=48)
        pen.text((300, 500), f"{n * 1111 + 2345}.00", font_size=14)
        page.save(tmp_path / f"{n}.png")
    assert len(images(pipeline(train={"e": described(tmp_path, "a.json", numbered(range(6)), holdout=2)}), "val")) == 2


def test_what_is_in_evaluation_leaves_training_and_is_counted(tmp_path):
    test = described(tmp_path, "b.json", ["0.png", "same.png", "near.png", "x_jpg.rf.1.png", "second.png"])
    train = described(tmp_path, "a.json", [*numbered(range(49)), "x_jpg.rf.2.png"])
    shutil.copy(tmp_path / "same.png", tmp_path / "1.png")
    Image.open(tmp_path / "near.png").resize((80, 60), Image.Resampling.BICUBIC).save(tmp_path / "2.png")
    two = write_json(tmp_path / "c.json", [chat("<image><image>?", "a", id="two", image=["3.png", "second.png"])])
    data = pipeline(train={"e": train}, test={"t": test | {"limit": 5}, "two": two})
    with pytest.warns(LitMMWarning, match="train.e: 5 samples.* test.t or test.two.*left out of training"):
        data.train_loader()
    assert images(data, "train") == set(numbered(range(4, 49))) and len(images(data, "test", "t")) == 5
    picture(tmp_path / "1.png", seed=1)  # Only the file's own size and time tell of this.
    assert "1.png" in images(pipeline(train={"e": train}, test={"t": test | {"limit": 5}, "two": two}), "train")


def test_the_same_bytes_in_two_parquet_files_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(kinship, "_MOST_SEARCHED_IMAGES", 0)
    embedded(tmp_path / "set", "train.parquet", range(20))
    embedded(tmp_path / "set", "test.parquet", range(18, 24))
    data = pipeline(train={"e": tmp_path / "set"})
    assert [sample.captions for sample in samples(data, "train")] == [(str(n),) for n in range(18)]


def test_a_prompt_without_an_image_stays_on_one_side(tmp_path):
    records = [chat(f"Question {n // 2}?", f"Answer {n}", id=n) for n in range(40)]
    test = write_json(tmp_path / "b.json", [chat(" Question 3?", "Another", id=0)])
    data = pipeline(train={"e": {"path": write_json(tmp_path / "a.json", records), "holdout": 8}}, test={"t": test})
    trained, held = ({int(sample.key) // 2 for sample in samples(data, stage)} for stage in ("train", "val"))
    assert len(held) == 4 and trained == set(range(20)) - held - {3}


def test_an_overlap_of_over_a_tenth_stops_training_until_the_user_chooses(data):
    train, test = (json.loads((data / f"vqa-rad/{name}set.json").read_text()) for name in ("train", "test"))
    tested = {record["image_name"] for record in test}
    with pytest.raises(ConfigError, match=r"over a tenth.*data.train.e.overlap=drop.*data.train.e.overlap=keep"):
        pipeline(train={"e": data / "vqa-rad"}).train_loader()
    kept, dropped = (pipeline(train={"e": {"path": data / "vqa-rad", "overlap": to}}) for to in ("keep", "drop"))
    assert len(samples(kept, "train")) == len(train) and len(samples(dropped, "test")) == len(test)
    assert images(dropped, "train") == {record["image_name"] for record in train} - tested


def test_a_val_entry_may_ask_for_training_data_while_a_test_stays_apart(tmp_path):
    train = described(tmp_path, "a.json", numbered(range(10)))
    test = described(tmp_path, "b.json", ["0.png"])
    data = pipeline(train={"e": train}, val={"e": train | {"overlap": "keep"}}, test={"e": test})
    assert len(set(keys_of(data.train_loader()))) == 9 and len(images(data, "val")) == 10


def test_no_remote_image_is_fetched_to_split(tmp_path):
    asked = []
    with serving(lambda method, path: asked.append(path) or files_of(tmp_path)(method, path)) as url:
        records = [{"image": f"{url}/{n}.png", "caption": "a"} for n in range(200)]
        write_json(tmp_path / "a.json", records)
        write_json(tmp_path / "b.json", records[:2])
        data = pipeline(train={"e": {"path": f"{url}/a.json", "holdout": 20}}, test={"t": f"{url}/b.json"})
    held = images(data, "val") | images(data, "test", "t")
    assert images(data, "train") == {record["image"] for record in records} - held and len(set(asked)) < 60


def test_no_shot_is_a_near_copy_though_the_data_is_too_large_to_search(tmp_path, monkeypatch):
    monkeypatch.setattr(kinship, "_MOST_SEARCHED_IMAGES", 0)
    train = coco(tmp_path, {n: [("cat", BOX)] for n in range(6)})
    test = coco(tmp_path, {n: [("cat", BOX)] for n in range(4)}, "other")
    for n in range(4):
        Image.open(tmp_path / f"other{n}.png").rotate(180).save(tmp_path / f"instances{n}.png")
    data = pipeline(train={"e": train}, test={"t": test}, fewshot={"novel": ["cat"], "phase": "novel", "k_shot": 2})
    assert sorted(data.fewshot.manifest["cat"]) == ["4", "5"]


def test_questions_that_differ_only_in_their_options_keep_their_keys_in_any_order(tmp_path):
    image = picture(tmp_path / "a.png").name
    records = [{"image": image, "question": "?", "options": [word, "dog"], "answer": "A"} for word in "xyz"]

    def keys(order, **more):
        entry = {"path": write_json(tmp_path / f"{len(more)}{order[0]['options'][0]}.json", order), **more}
        return {sample.options[0]: sample.key for sample in samples(pipeline(train={"e": entry}), "train")}

    assert keys(records) == keys(records[::-1]) and len(set(keys(records).values())) == 3
    alone = keys(records[1:2])["y"]  # Release 0.1.0 gave the three this key, and numbered them.
    assert set(keys(records, exclude=write_json(tmp_path / "x", {"version": 2, "keys": [f"{alone}-2"]}))) == {"x", "z"}
    assert set(keys(records, exclude=[alone, keys(records)["z"]])) == {"y"}


def test_a_state_from_before_splits_were_honoured_resumes_and_says_so_once(tmp_path):
    class_folders(tmp_path)
    earlier = pipeline(train={"e": {"path": tmp_path, "split": "all"}})
    earlier.train_loader().next_batch()
    state = earlier.state_dict()
    released = {"version": 1, "fewshot": None, "stream": state["stream"] | {"version": 2}}
    data = pipeline(train={"e": tmp_path})
    with pytest.warns(LitMMWarning) as caught:
        data.load_state_dict(released)
        loader = data.train_loader()
    assert sum("an earlier version" in str(item.message) for item in caught) == 1
    assert loader.progress.batches == 1 and all("/train/" in key for key in keys_of(loader))
    data.load_state_dict(state | {"entry_defaults": {}})
    with pytest.raises(ConfigError, match="the data has changed"):
        data.train_loader()


def test_samples_of_one_prompt_are_held_out_by_id_and_another_entrys_ids_do_not_count(tmp_path):
    same = write_json(tmp_path / "same.json", [chat("Tell a joke.", f"Joke {n}.", id=n) for n in range(10)])
    other = write_json(tmp_path / "other.json", [chat(f"What is {n}?", "A number.", id=n) for n in range(10)])
    by_id = {"path": same, "group_by": "id"}
    held = Pipeline(train={"a": by_id | {"holdout": 3, "overlap": "keep"}}, processor="tiny").datasets
    assert (len(held["train"]["a"]), len(held["val"]["a"])) == (7, 3)
    tested = Pipeline(train={"a": by_id | {"overlap": "drop"}}, test={"b": other}, processor="tiny").datasets
    assert len(tested["train"]["a"]) == 10 and not tested["train"]["a"].overlaps

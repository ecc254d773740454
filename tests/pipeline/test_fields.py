"""`where`, `balance_by`, and the fields in a prediction."""

import random
from collections import Counter

import pytest

from lit_mm import Entry
from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.pipeline.datasets import open_dataset
from tests.support import batches, chat, coco, jsonl, keys_of, module, picture, train, write_json


def kept(path, **where):
    return list(open_dataset("e", "train", Entry(path, where=where)).index)


def questions(folder, fields):
    picture(folder / "a.png")
    rows = [{"id": n, "image": "a.png", "question": f"Q{n}?", "answer": "yes", **own} for n, own in enumerate(fields)]
    return write_json(folder / "q.jsonl", rows)


@pytest.mark.parametrize("seed", range(6))
def test_where_keeps_what_a_plain_filter_keeps(tmp_path, seed):
    rng = random.Random(seed)
    choices = {"organ": ["chest", "head", None], "year": [2020, 2021, 2022], "checked": [True, False]}
    rows = [{name: rng.choice(values) for name, values in choices.items()} for _ in range(60)]
    where = {name: rng.sample(choices[name], rng.randint(1, 2)) for name in rng.sample(list(choices), 2)}
    expected = [str(n) for n, row in enumerate(rows) if all(row[name] in where[name] for name in where)]
    sparse = [{name: value for name, value in row.items() if value is not None} for row in rows]
    assert [sample.key for sample in kept(questions(tmp_path, sparse), **where)] == expected


def test_values_match_as_people_spell_them(tmp_path):
    picture(tmp_path / "a.png")
    rows = ["a.png,A?,1, Chest ,2.0,TRUE", "a.png,B?,1,chest,20,TRUE", "a.png,C?,1,chest,2,FALSE"]
    (tmp_path / "q.csv").write_text("\n".join(["image,question,answer,Body Part,grade,checked", *rows]))
    assert [sample.question for sample in kept(tmp_path / "q.csv", body_part="chest", grade=2, checked=True)] == ["A?"]


def test_nested_fields_and_lists(tmp_path):
    path = questions(
        tmp_path, [{"meta": {"organ": "chest"}, "tags": ["a"]}, {"meta": {"organ": "head"}, "tags": ["a", "b"]}]
    )
    for where in ({"meta.organ": "head"}, {"meta": {"organ": "head"}}, {"tags": "b"}):
        assert [sample.key for sample in kept(path, **where)] == ["1"]


def test_rows_are_chosen_before_they_are_joined(tmp_path):
    picture(tmp_path / "a.png")
    (tmp_path / "c.csv").write_text("image,caption,language\na.png,Ein Hund,de\na.png,A dog,en\na.png,Un chien,fr\n")
    assert [sample.captions for sample in kept(tmp_path / "c.csv", language="en")] == [("A dog",)]
    (tmp_path / "b.csv").write_text("image,xmin,ymin,xmax,ymax,class,by\na.png,2,2,9,9,cat,A\na.png,3,3,8,8,dog,B\n")
    assert [[item.category for item in sample.objects] for sample in kept(tmp_path / "b.csv", by="B")] == [["dog"]]


def test_a_field_that_chooses_records_stays_in_their_fields_and_answers(tmp_path):
    picture(tmp_path / "a.png")
    (tmp_path / "b.csv").write_text("image,xmin,ymin,xmax,ymax,class,by\na.png,2,2,9,9,cat,A\n")
    assert kept(tmp_path / "b.csv", by="A")[0].fields["by"] == "A"
    (tmp_path / "f.csv").write_text("id,image,shop,total\n1,a.png,Corner,4\n2,a.png,Mall,5\n")
    (sample,) = open_dataset("e", "train", Entry(tmp_path / "f.csv", task="extract", where={"shop": "mall"})).index
    assert sample.document == '{"shop": "Mall", "total": "5"}'


def test_cocos_captions_are_chosen_by_their_own_fields_or_their_images(tmp_path):
    images = [{"id": n, "file_name": picture(tmp_path / f"{n}.png", seed=n).name, "license": n} for n in (1, 2)]
    said = [(1, "A dog.", False), (1, "A cat.", True), (2, "A car.", False)]
    rows = [{"image_id": image, "caption": text, "foil": foil} for image, text, foil in said]
    path = write_json(tmp_path / "foil.json", {"images": images, "annotations": rows})
    assert [sample.captions for sample in kept(path, foil=False)] == [("A dog.",), ("A car.",)]
    rows = [{"image_id": image, "caption": text} for image, text, _ in said]
    path = write_json(tmp_path / "plain.json", {"images": images, "annotations": rows})
    assert [sample.captions for sample in kept(path, license=2)] == [("A car.",)]


def test_chats_class_folders_and_a_pair_of_vqa_files(tmp_path):
    chats = write_json(tmp_path / "chats.json", [chat("Hi", "Ho", id=n, source="ab"[n]) for n in range(2)])
    assert [sample.key for sample in kept(chats, source="b")] == ["1"]
    for seed, name in enumerate(("cat", "dog", "eel")):
        picture(tmp_path / "classes" / name / "0.png", seed=seed)
    assert [s.objects[0].category for s in kept(tmp_path / "classes", label=["cat", "eel"])] == ["cat", "eel"]
    picture(tmp_path / "vqa/a.png")
    asked = [{"question_id": n, "image": "a.png", "question": "What?"} for n in range(2)]
    answered = [{"question_id": n, "answer": "1", "answer_type": ("other", "number")[n]} for n in range(2)]
    write_json(tmp_path / "vqa/v2_questions.json", {"questions": asked})
    write_json(tmp_path / "vqa/v2_annotations.json", {"annotations": answered})
    assert [(s.key, s.answers[0].text) for s in kept(tmp_path / "vqa", answer_type="number")] == [("1", "1")]


def test_a_mistake_names_what_there_is(tmp_path):
    path = questions(tmp_path, [{"organ": "chest", "year": 1}, {"organ": "head", "year": 2}])
    with pytest.raises(ConfigError, match="Did you mean 'organ'"):
        kept(path, orgen="chest")
    with pytest.raises(ConfigError, match=r"no record has organ 'chets'. Its values: 'chest', 'head'"):
        kept(path, organ="chets")
    with pytest.warns(LitMMWarning, match="no record has organ 'haed'"):
        kept(path, organ=["chest", "haed"])
    with pytest.raises(DataError, match="no samples that meet all of `where`"):
        kept(path, organ="chest", year=2)
    with pytest.raises(ConfigError, match="`ignore` hides it"):
        batches(module(train={"e": {"path": path, "where": {"organ": "chest"}, "ignore": ["organ"]}}), 1)
    with pytest.raises(ConfigError, match=r"balance_by: .*Did you mean 'organ'"):
        batches(module(train={"e": {"path": path, "balance_by": "orgen"}}), 1)


def test_a_balanced_entry_draws_values_alike_and_every_sample_in_turn(tmp_path):
    organs = ["chest"] * 16 + ["head"] * 3 + [None]
    entry = {"path": questions(tmp_path, [{"organ": organ} for organ in organs]), "balance_by": "organ"}
    options = {"batch_size": 4, "group_by_length": False}
    drawn = keys_of(batches(data := module(train={"e": entry}, **options), 12))
    numbers = [int(key.removeprefix("e/")) for key in drawn]
    assert Counter(organs[number] for number in numbers) == {"chest": 16, "head": 16, None: 16}
    assert set(numbers) == set(range(20))
    unbalanced = module(train={"e": {"path": entry["path"]}}, **options)
    with pytest.raises(ConfigError, match=r"the balance of train.e was by organ"):
        unbalanced.load_state_dict(data.state_dict())
        batches(unbalanced, 1)


def test_boxes_are_balanced_by_their_categories(tmp_path):
    images = {number: [("cat" if number else "dog", [2, 2, 9, 9])] for number in range(10)}
    entry = {**coco(tmp_path, images), "balance_by": "category"}
    drawn = Counter(keys_of(batches(module(train={"e": entry}, batch_size=2, group_by_length=False), 9)))
    assert sorted(drawn.values()) == [1] * 9 + [9]


def test_a_prediction_has_its_records_fields(tmp_path):
    path = questions(tmp_path, [{"organ": "chest", "dose": float("nan"), "meta": {"site": 4}}, {"organ": "head"}])
    train(tmp_path / "run", path, "mode=test", "data.where.organ=chest", "data.max_new_tokens=2")
    (line,) = jsonl(tmp_path / "run/predictions/q.jsonl")
    assert line["fields"].items() >= {"organ": "chest", "dose": None, "meta.site": 4}.items()

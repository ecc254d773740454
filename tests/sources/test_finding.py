"""Folders in which a careless search would read the wrong thing without a word."""

import pytest

from tests.support import dump, picture, refusal, write_json


def folder_of(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            picture(root / name)
        elif isinstance(content, str):
            (root / name).write_text(content)
        else:
            write_json(root / name, content)
    return root


def found(root, *arguments):
    return [
        (sample["images"][0]["path"].removeprefix(f"{root}/"), *sample.get("captions", ()))
        for sample in dump(*arguments)
    ]


CASES = {
    "a mask named as its photo": (
        {
            "notes/val.json": [{"image": "1.jpg", "text": "a", "title": "IMG"}],
            "notes/val/1.png": None,
            "val/1.jpg": None,
        },
        ["notes/val.json"],
        [("val/1.jpg", "a")],
    ),
    "a split in a file's name": (
        {"train/test_tube.jpg": None, "train/test_tube.txt": "a", "val/train_7.jpg": None, "val/train_7.txt": "b"},
        ["", "--split", "train"],
        [("train/test_tube.jpg", "a")],
    ),
    "a caption whose image is gone": (
        {"cats/1.jpg": None, "cats/1.txt": "cat", "dogs/1.txt": "dog", "dogs/2.jpg": None, "dogs/2.txt": "pup"},
        [""],
        [("cats/1.jpg", "cat"), ("dogs/2.jpg", "pup")],
    ),
    "a note beside the table": (
        {"NOTES.txt": "Fields: a name, caption, and more\nBy me\n", "c.csv": "image,caption\n1.jpg,a\n", "1.jpg": None},
        [""],
        [("1.jpg", "a")],
    ),
    "an empty split": (
        {"c.csv": "image,caption,split\n1.jpg,a,test\n2.jpg,b,\n", "1.jpg": None, "2.jpg": None},
        ["c.csv", "--split", "test"],
        [("1.jpg", "a")],
    ),
    "an image named train": (
        {"train.csv": "image,caption\ntrain.jpg,a\n", "images/train.jpg": None},
        [""],
        [("images/train.jpg", "a")],
    ),
    "a category named train": (
        {"bus/1.jpg": None, "train/1.jpg": None},
        [""],
        [("bus/1.jpg", "bus"), ("train/1.jpg", "train")],
    ),
    "a caption that is JSON": (
        {"c.jsonl": [{"image": "1.jpg", "caption": '["a", "b"]'}], "1.jpg": None},
        ["", "--format", "captions"],
        [("1.jpg", '["a", "b"]')],
    ),
    "a list in a cell": (
        {"c.csv": "image,caption\n1.jpg,\"['a', 'b']\"\n", "1.jpg": None},
        [""],
        [("1.jpg", "a", "b")],
    ),
    "quotation marks on two rows": (
        {"c.tsv": 'image\tcaption\n1.jpg\t"a\n2.jpg\t12"\n', "1.jpg": None, "2.jpg": None},
        [""],
        [("1.jpg", '"a'), ("2.jpg", '12"')],
    ),
    "Karpathy's splits at full size": (
        {
            "dataset_coco.json": {
                "images": [
                    {"filepath": "val2014", "filename": "1.jpg", "split": split, "sentences": [{"raw": split}]}
                    for split in ["test"] + ["train"] * 20_000
                ]
            },
            "val2014/1.jpg": None,
        },
        ["", "--split", "test"],
        [("val2014/1.jpg", "test")],
    ),
}


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize(("files", "arguments", "expected"), CASES.values(), ids=CASES)
def test_the_right_image_gets_the_right_text(tmp_path, files, arguments, expected):
    assert found(tmp_path, folder_of(tmp_path, files) / arguments[0], *arguments[1:]) == expected


def test_an_unknown_table_is_not_passed_over_for_the_folders_names(tmp_path, capsys):
    folder_of(tmp_path, {"metadata.csv": "file_name,prompt\nphotos/1.jpg,a\n", "photos/1.jpg": None})
    shown = "metadata.csv has: file_name='photos/1.jpg', prompt='a'. Set `columns: {caption: prompt}`."
    assert shown in refusal(capsys, "dump", tmp_path)


def test_a_renamed_image_is_found_again(tmp_path):
    folder_of(tmp_path, {"c.csv": "image,caption\n1.jpg,a\n", "images/1.jpg": None})
    dump(tmp_path / "c.csv")
    (tmp_path / "images/1.jpg").rename(tmp_path / "images/1.JPG")
    assert found(tmp_path, tmp_path / "c.csv") == [("images/1.JPG", "a")]


def test_rows_of_one_object_each_make_one_sample(tmp_path):
    folder_of(tmp_path, {"b.csv": 'image,label,bbox\n1.jpg,cat,"[1,2,3,4]"\n1.jpg,dog,"[5,6,7,8]"\n', "1.jpg": None})
    assert [[item["category"] for item in sample["objects"]] for sample in dump(tmp_path, "--box-format", "xyxy")] == [
        ["cat", "dog"]
    ]

import csv
import json
from collections import Counter

import pytest

from tests.support import coco, dump, picture, refusal, write_json

OBJECTS = {1: [("cat", [0, 0, 10, 20]), ("no", [30, 8, 64, 48])], 2: [("cat", [5, 6, 7, 9])], 3: []}


def voc_xml(*objects, size=(64, 48)):
    boxes = "".join(
        f"<object><name>{name}</name><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        f"<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in objects
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{stated}{boxes}</annotation>"


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_one_dataset_in_four_formats_dumps_the_same_objects(tmp_path):
    coco(tmp_path / "coco", OBJECTS)
    save(tmp_path / "yolo/data.yaml", "path: /elsewhere\ntrain: ../images/train\nnames: [cat, no]")
    for key, objects in OBJECTS.items():
        for folder in ("voc/JPEGImages", "yolo/images/train", "dota/images"):
            picture(tmp_path / folder / f"{key}.jpg", (64, 48))
        # VOC: the first pixel is 1, and both ends are inside. YOLO: centre and size, over the image's size.
        save(
            tmp_path / f"voc/Annotations/{key}.xml",
            voc_xml(*((n, (x0 + 1, y0 + 1, x1, y1)) for n, (x0, y0, x1, y1) in objects)),
        )
        rows = [
            f"{int(n == 'no')} {(a + c) / 128} {(b + d) / 96} {(c - a) / 64} {(d - b) / 48}"
            for n, (a, b, c, d) in objects
        ]
        save(tmp_path / f"yolo/labels/train/{key}.txt", "\n".join(rows))
        rows = [f"{a} {b} {c} {b} {c} {d} {a} {d} {n} 0" for n, (a, b, c, d) in objects]
        save(tmp_path / f"dota/labelTxt/{key}.txt", "\n".join(rows))
    for name in ("coco", "voc", "yolo", "dota", "voc/Annotations", "yolo/data.yaml", "dota/labelTxt"):
        samples = dump(tmp_path / name)
        assert {int(s["key"]): [(o["category"], o["box"]) for o in s.get("objects", [])] for s in samples} == OBJECTS, (
            name
        )
        assert all(sample["images"][0]["width"] == 64 for sample in samples)


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_coco_boxes_equal_pycocotools(data, split):
    from pycocotools.coco import COCO

    oracle = COCO(data / f"coco/annotations/instances_{split}2017.json")
    expected = {
        str(key): [
            (oracle.cats[item["category_id"]]["name"], [x, y, x + w, y + h], bool(item["iscrowd"]))
            for item in oracle.imgToAnns[key]
            for x, y, w, h in [item["bbox"]]
        ]
        for key in oracle.imgs
    }
    samples = dump(data / "coco", "--format", "coco", "--split", split)
    assert {
        s["key"]: [(o["category"], o["box"], "crowd" in o) for o in s.get("objects", [])] for s in samples
    } == expected


@pytest.mark.slow
def test_real_voc_boxes_equal_the_publishers_export_less_two_of_no_area(data):
    with pytest.warns(UserWarning, match=r"no area are left out \(2\)"):
        samples = dump(data / "bccd")
    with open(data / "bccd/test.csv") as file:
        rows = [
            (row["filename"][:-4], row["cell_type"], *(int(row[n]) for n in ("xmin", "ymin", "xmax", "ymax")))
            for row in csv.DictReader(file)
        ]
    expected = Counter((key, name, x0 - 1, y0 - 1, x1, y1) for key, name, x0, y0, x1, y1 in rows if x0 < x1)
    assert Counter((s["key"], o["category"], *o["box"]) for s in samples for o in s["objects"]) == expected
    assert [s["key"] for s in dump(data / "bccd", "--split", "test")] == (
        data / "bccd/ImageSets/Main/test.txt"
    ).read_text().split()


def test_real_dota_keeps_its_corners_in_order(data):
    sample = dump(data / "dota")[1]
    assert sample["objects"][0] == {
        "category": "small-vehicle",
        "box": [674, 375, 684, 395],
        "quad": [674, 375, 683, 375, 684, 394, 675, 395],
    }
    assert len(sample["objects"]) == len((data / "dota/labelTxt/P1888.txt").read_text().splitlines()) - 2


def test_real_receipts_keep_their_commas_and_fields(data):
    sample = dump(data / "sroie")[0]
    lines = (data / "sroie/box/000.csv").read_text().splitlines()
    assert [word["text"] for word in sample["words"]] == [line.split(",", 8)[8].strip() for line in lines]
    assert sample["words"][0]["box"] == [72, 25, 326, 64] and sample["document"]["total"] == "9.00"


def test_category_ids_may_have_gaps(tmp_path):
    picture(tmp_path / "a.png")
    content = {
        "categories": [{"id": 90, "name": "last"}, {"id": 0, "name": "zero"}, {"id": "3", "name": "three"}],
        "images": [{"id": 0, "file_name": "a.png"}],
        "annotations": [{"image_id": "0", "category_id": number, "bbox": ["1", 1, 2, 2]} for number in (0, 3, "90")],
    }
    assert [item["category"] for item in dump(write_json(tmp_path / "c.json", content))[0]["objects"]] == [
        "zero",
        "three",
        "last",
    ]


@pytest.mark.parametrize(
    ("rows", "quad"),
    [("0 .25 0 .5 .5 .25 1 0 .5", [10, 0, 20, 15, 10, 30, 0, 15]), ("0 .25 0 .5 .5 .25 1 0 .5\n0 0 0 1 0 1 1", None)],
)
def test_yolo_rows_of_eight_are_oriented_boxes_unless_the_set_has_segments(tmp_path, rows, quad):
    picture(tmp_path / "images/a.png")
    save(tmp_path / "labels/a.txt", rows)
    save(tmp_path / "classes.txt", "kite")
    found = dump(tmp_path)[0]["objects"][0]
    assert (found["box"], found.get("quad")) == ([0, 0, 20, 30], quad)


def test_diors_oriented_boxes(tmp_path):
    picture(tmp_path / "a.jpg")
    places = {"left_top": (5, 1), "right_top": (9, 4), "right_bottom": (6, 8), "left_bottom": (2, 5)}
    corners = "".join(f"<x_{name}>{x}</x_{name}><y_{name}>{y}</y_{name}>" for name, (x, y) in places.items())
    save(
        tmp_path / "a.xml",
        f"<annotation><object><name>ship</name><difficult>1</difficult><robndbox>{corners}</robndbox></object></annotation>",
    )
    assert dump(tmp_path)[0]["objects"] == [
        {"category": "ship", "box": [2, 1, 9, 8], "quad": [5, 1, 9, 4, 6, 8, 2, 5], "difficult": True}
    ]


@pytest.mark.parametrize(("stated", "box"), [((48, 64), [0, 0, 10, 20]), ((64, 48), [28, 0, 48, 10])])
def test_the_stated_size_says_whether_boxes_are_on_upright_or_stored_pixels(tmp_path, stated, box):
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
    save(tmp_path / "a.xml", voc_xml(("cat", (1, 1, 10, 20)), size=stated))
    (sample,) = dump(tmp_path)
    assert (sample["images"][0]["width"], sample["objects"][0]["box"]) == (48, box)


COLUMNS = "level page_num block_num par_num line_num word_num left top width height conf text"
TESSERACT = f"{COLUMNS}\n4 1 1 1 1 0 1 2 3 4 -1 \n".replace(" ", "\t")
WORD = {"text": '"Hi,', "box": [1, 2, 4, 6]}


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("gt_a.txt", '\ufeff1,2,4,2,4,6,1,6,"Hi,\r\n', WORD),
        ("a.tsv", TESSERACT + '5\t1\t1\t1\t1\t1\t1\t2\t3\t4\t95.5\t"Hi,\n', {**WORD, "confidence": 0.955}),
        (
            "a.csv",
            'Text;Level;Word Num;Left;Top;Width;Height;Conf\n"""Hi,";5;1;1;2;3;4;50',
            {**WORD, "confidence": 0.5},
        ),
        ("a.json", json.dumps({"form": [{"text": "x", "words": [WORD]}]}), WORD),
        (
            "all.jsonl",
            json.dumps({"image": "a.png", "words": [{**WORD, "confidence": "0.5"}]}),
            {**WORD, "confidence": 0.5},
        ),
        (
            "all.jsonl",
            json.dumps({"file_name": "a.png", "ground_truth": json.dumps({"gt_parse": {"text_sequence": '"Hi,'}})}),
            {"text": '"Hi,'},
        ),
    ],
    ids=["icdar", "tesseract", "tesseract from a spreadsheet", "funsd", "records", "donut"],
)
def test_ocr_layouts(tmp_path, name, content, word):
    picture(tmp_path / "a.png")
    save(tmp_path / name, content)
    assert dump(tmp_path)[0]["words"] == [word]


def test_an_image_folder_takes_categories_from_its_subfolders(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "val/cat/1.png"):
        picture(tmp_path / name)
    found = [(sample["key"], sample["objects"]) for sample in dump(tmp_path, "--split", "train")]
    assert found == [(f"train/{name}/1", [{"category": name, "box": [0, 0, 40, 30]}]) for name in ("cat", "dog")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.xml",
            voc_xml(("c", (1, 1, 5, 5)), ("c", (190, 1, 181, 5))),
            "a.xml, object 2: xmax (181) is left of xmin (190).",
        ),
        ("a.xml", '<!DOCTYPE annotation [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities are not expanded"),
        ("a.xml", "<annotation><object>", "a.xml: not valid XML"),
        ("a.txt", "gsd:1\n1 2 3 4 5 6 7 ship 0", "a.txt, line 2: each of the 8 coordinates must be a number"),
        ("a.txt", "0 .5 .5 .1 .1\n0 20 20 5 5", "a.txt, line 2: 20 is no fraction"),
        ("a.txt", "7 .5 .5 .1 .1", "a.txt, line 1: class 7 is not among"),
    ],
)
def test_a_broken_annotation_is_refused_with_its_place(tmp_path, capsys, name, content, expected):
    picture(tmp_path / "a.png")
    save(tmp_path / "classes.txt", "cat")
    save(tmp_path / name, content)
    assert expected in refusal(capsys, "dump", tmp_path)


def test_a_folder_of_several_formats_is_told_apart_by_the_task(data, capsys):
    from tests.support import module

    assert "several formats (coco_captions, coco)" in refusal(capsys, "dump", data / "coco")
    entries = {task: {"path": data / "coco", "split": "val", "task": task} for task in ("caption", "detection")}
    assert module(test=entries).names("test") == ["caption", "detection"]

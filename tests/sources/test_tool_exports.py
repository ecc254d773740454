"""The exports of labelme, CVAT, Label Studio, Create ML and KITTI."""

import warnings

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from lit_mm.errors import LitMMError
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, Example
from tests.sources.examples.tool_exports import (
    CENTRED,
    CVAT_META,
    KITTI_ROWS,
    PLACE,
    RESULTS,
    SIZED,
    cvat,
    labelme,
    png,
    result,
    shape,
    task,
)
from tests.support import answers, batches, module


def read(folder, files=None, **options):
    """The samples, the index's summary, and all that the user is told."""
    source = Source(Example("", files or {}).write(folder), **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        index = open_source(source)[2]
        vouch_for(source, index)
    return list(map(measure, index)), index.summary, " ".join(str(warning.message) for warning in told)


def boxes(sample):
    return [(item.category, item.box) for item in sample.objects]


def pixels(item):
    return coco_mask.decode(dict(item.rle)).astype(bool)


def test_labelme_shapes_become_objects_and_the_rest_is_counted(tmp_path):
    patch = np.array([[0, 1, 1], [0, 1, 0]], np.uint8)
    drawn = [
        shape("rectangle", [[9, 2], [1, 8]], "corners"),
        shape("circle", [[10, 10], [13, 14]], "circle"),
        shape("oriented_rectangle", [[5, 0], [10, 5], [5, 10], [0, 5]], "turned"),
        shape("mask", [[20, 21], [22, 22]], "mask", mask=png(Image.fromarray(patch))),
        shape("polygon", [[0, 0], [4, 0], [4, 4]], "parts", group_id=0),
        shape("polygon", [[10, 10], [14, 10], [14, 14]], "parts", group_id=0),
        shape("rectangle", [[0, 0], [3, 3]], "__ignore__"),
        *(shape("point", [[1, 1]], "nose"), shape("point", [[2, 1]], "nose"), shape("line", [[1, 1], [5, 5]], "edge")),
    ]
    content = labelme(*drawn, flags={"day": True, "night": False})
    [sample], summary, told = read(tmp_path, {"a.png": IMAGE, "a.json": content})
    assert boxes(sample) == [
        *(("corners", (1, 2, 9, 8)), ("circle", (5, 5, 15, 15)), ("turned", (0, 0, 10, 10))),
        *(("mask", (21, 21, 23, 23)), ("parts", (0, 0, 14, 14)), ("", (0, 0, 3, 3))),
    ]
    assert sample.objects[2].quad == (5, 0, 10, 5, 5, 10, 0, 5) and len(sample.objects[4].polygons) == 2
    assert np.argwhere(pixels(sample.objects[3])).tolist() == [[21, 21], [21, 22], [22, 21]]
    assert sample.objects[5].ignored and sample.captions == ("day",) and "nose" not in summary.categories
    assert "'point' cannot be objects and are left out (2)" in told and "'line'" in told


@pytest.mark.parametrize("written", ["..\\photos\\a.png", "C:\\Users\\me\\a.png", "gone\\a.png", "old_name.png"])
def test_labelme_finds_its_image_however_it_was_moved(tmp_path, written):
    image = "photos/a.png" if "photos" in written else "json/a.png"
    [sample], *_ = read(tmp_path, {image: IMAGE, "json/a.json": labelme(imagePath=written)})
    assert sample.image.path == str(tmp_path / image)


def test_labelme_reads_an_embedded_image_of_any_length(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 700, 3), dtype=np.uint8))
    content = labelme(shape("rectangle", [[1, 2], [9, 8]]), imageData=png(noise), imageWidth=700, imageHeight=600)
    [sample], *_ = read(tmp_path, {"a.json": dict(sorted(content.items()))})
    assert sample.image.size == (700, 600) and boxes(sample) == [("cat", (1, 2, 9, 8))]


def test_cvat_shapes_become_objects_and_the_rest_is_counted(tmp_path):
    drawn = (
        '<box label="box" xtl="10" ytl="10" xbr="30" ybr="16" rotation="30"><attribute name="colour">red</attribute>'
        '</box><ellipse label="egg" cx="20" cy="15" rx="8" ry="2" rotation="90"/><tag label="day"/>'
        '<mask label="mask" rle="1, 3, 2" left="5" top="6" width="3" height="2"/><points label="nose" points="1,2"/>'
    )
    [sample], summary, told = read(tmp_path, {"images/a.png": IMAGE, "annotations.xml": cvat(drawn, CVAT_META)})
    expected = np.roll(cv2.boxPoints(((20, 13), (20, 6), 30)), -1, 0)
    assert sample.objects[0].quad == pytest.approx(expected.ravel().tolist(), abs=1e-4)
    assert sample.objects[0].box == pytest.approx([*expected.min(0), *expected.max(0)], abs=1e-4)
    assert boxes(sample)[1:] == [("egg", (18, 7, 22, 23)), ("mask", (5, 6, 8, 8))]
    assert np.argwhere(pixels(sample.objects[2])).tolist() == [[6, 6], [6, 7], [7, 5]]
    assert sample.captions == ("day",) and summary.categories == ["box", "egg", "mask", "dog"]
    assert "'points'" in told and "image.box.attribute.colour" in told


def test_a_cvat_project_is_split_by_subset(tmp_path):
    images = "".join(f'<image name="a.png" subset="{name}"/>' for name in ("Train", "Validation"))
    files = {"images/Train/a.png": IMAGE, "images/Validation/a.png": IMAGE}
    files["annotations.xml"] = f"<annotations>{images}</annotations>"
    assert read(tmp_path, files)[1].splits == ["Train", "Validation"]
    [sample], _, told = read(tmp_path, split="val")
    assert sample.image.path.endswith("Validation/a.png") and not told


def test_label_studio_joins_the_results_of_a_region_and_turns_it_about_its_corner(tmp_path):
    turned = result("rectanglelabels", {**PLACE, "rotation": 90, "rectanglelabels": ["bar"]}, id="r4")
    brush = result("brushlabels", {"format": "rle", "rle": [0], "brushlabels": ["sky"]}, id="r5")
    [sample], _, told = read(tmp_path, {"a.png": IMAGE, "export.json": [task(*RESULTS, turned, brush)]})
    assert boxes(sample) == [("Text", (10, 3, 30, 9)), ("cat", (0, 0, 20, 15)), ("bar", (4, 3, 10, 23))]
    assert [(word.text, word.box) for word in sample.words] == [("OPEN", (10, 3, 30, 9))]
    assert sample.captions == ("day",) and "'brush'" in told


def test_label_studio_takes_one_finished_annotation_per_task_and_no_prediction(tmp_path):
    def by(label, day, **more):
        drawn = result("rectanglelabels", {**PLACE, "rectanglelabels": [label]})
        return {"result": [drawn], "updated_at": f"2024-01-0{day}T00:00:00Z", **more}

    annotations = {
        "a": [by("latest", 2), by("earlier", 1), by("cancelled", 3, was_cancelled=True)],
        "b": [by("truth", 1, ground_truth=True), by("latest", 2)],
        "c": [],
    }
    tasks = [
        {"id": name, "data": {"img": f"/data/upload/1/{name}.png"}, "annotations": own, "predictions": [by("guess", 4)]}
        for name, own in annotations.items()
    ]
    samples, summary, told = read(tmp_path, {"a.png": IMAGE, "b.png": IMAGE, "export.json": tasks})
    assert [len(sample.objects) for sample in samples] == [1, 1] and summary.categories == ["latest", "truth"]
    assert sorted(summary.notes.values()) == [1, 1, 2] and "predictions" in told


def row(number=1, **controls):
    return {"image": "/data/upload/1/a.png", "id": 1, **controls, "annotator": number, "annotation_id": number}


def test_label_studio_rows_of_one_task_are_not_merged(tmp_path):
    rows = [
        {**row(day, label=[{**SIZED, "rectanglelabels": [name]}]), "updated_at": f"2024-01-0{day}"}
        for day, name in ((2, "dog"), (1, "cat"))
    ]
    [sample], _, told = read(tmp_path, {"a.png": IMAGE, "export.json": rows})
    assert boxes(sample) == [("dog", (10, 3, 30, 9))] and "several annotations" in told


@pytest.mark.parametrize(
    ("written", "image"),
    [
        ("/data/local-files/?d=home/set/my%20cat.png", "set/my cat.png"),
        ("http://localhost:8080/data/upload/3/0a1b2c3d-a.png", "images/0a1b2c3d-a.png"),
        ("/data/upload/3/0a1b2c3d-a.png", "a.png"),
    ],
)
def test_label_studio_finds_the_images_that_it_served(tmp_path, written, image):
    tasks = [task(result("textarea", {"text": ["A cat."]}, "caption"), image=written)]
    [sample], *_ = read(tmp_path, {image: IMAGE, "export.json": tasks})
    assert sample.image.path == str(tmp_path / image) and sample.captions == ("A cat.",)


def test_label_studio_asks_which_control_and_which_image_and_the_advice_works(tmp_path):
    rows = [{"left": "/data/upload/1/b.png", **row(animal="cat", quality="good"), "lead_time": 1}]
    rows[0] = {"right" if name == "image" else name: value for name, value in rows[0].items()}
    with pytest.raises(LitMMError, match=r"left and right .* `columns: \{image: FIELD\}`"):
        read(tmp_path, {"a.png": IMAGE, "export.json": rows})
    with pytest.raises(LitMMError, match=r"`columns: \{caption: animal\}`"):
        read(tmp_path, columns={"image": "right"})
    [sample], _, told = read(tmp_path, columns={"image": "right", "caption": "animal"})
    assert sample.captions == ("cat",) and "quality" in told


def test_create_ml_boxes_are_given_by_their_centre(tmp_path):
    files = {
        "a.png": IMAGE,
        "b.png": IMAGE,
        "a.json": [{"image": "a.png", "verified": False, "annotations": [CENTRED]}],
        "b.json": [{"image": "b.png", "verified": False, "annotations": []}],
    }
    assert list(map(boxes, read(tmp_path, files)[0])) == [[("cat", (1, 2, 9, 8))], []]


def test_kitti_reads_the_left_camera_and_never_asks_for_dont_care(tmp_path):
    files = {f"{folder}/00000{n}.png": IMAGE for folder in ("training/image_2", "training/image_3") for n in (0, 1)}
    files |= {"testing/image_2/000000.png": IMAGE, "training/calib/000000.txt": "P0: " + "7.0e+02 " * 12}
    files |= {"training/label_2/000000.txt": KITTI_ROWS, "training/label_2/000001.txt": ""}
    files |= {"ImageSets/val.txt": "000001\n", "ImageSets/test.txt": "000000\n"}
    samples, _, told = read(tmp_path, files)
    assert samples[0].image.path.endswith("training/image_2/000000.png") and "calib" in told and "rotation_y" in told
    assert [(item.box, item.ignored) for item in samples[0].objects] == [((1, 2, 9, 8), False), ((20, 2, 30, 8), True)]
    assert [sample.key for sample in read(tmp_path, split="val")[0]] == ["000001"]
    with pytest.raises(LitMMError, match="training images only"):
        read(tmp_path, split="test")
    data = module(train={"road": {"path": tmp_path, "split": "all"}})
    assert data.trained_categories() == ["Car"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("annotations.xml", '<annotations><track id="0" label="car"/></annotations>', "CVAT for video"),
        ("annotations.xml", cvat('<box label="a" xtl="9" ytl="1" xbr="2" ybr="8"/>'), "image 1, box 1: xmax"),
        ("annotations.xml", cvat('<mask label="a" rle="1" left="0" top="0" width="2" height="2"/>'), "sum to 1,"),
        ("a.json", labelme(shape("circle", [[1, 2]])), "a.json, shape 1: a circle has 2 points"),
        ("a.json", labelme(shape("mask", [[1, 2], [3, 4]], mask="AAAA")), "not a readable PNG"),
        ("min.json", [row(bbox=[SIZED, {**SIZED, "y": 50}], transcription="one")], "Export the project as JSON"),
        ("boxes.json", [{"image": "a.png", "annotations": [CENTRED]}] * 2, "describes the same image"),
        ("a.txt", KITTI_ROWS + "Car 0 0 0 1 2 9 8\n", "line 3: expected a type and 14 numbers"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, name, content, expected):
    with pytest.raises(LitMMError, match=f"{name}") as refused:
        read(tmp_path, {"a.png": IMAGE, name: content})
    assert expected in str(refused.value)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("labelme_shapes/blocks", [("red", (20, 10, 60, 50))]),
        ("label_studio/yolo", [("red", (20, 10, 60, 50))]),
        ("roboflow_exports/coco", [("red", (20, 10, 60, 50)), ("blue", (120, 40, 180, 90))]),
        ("roboflow_exports/yolo", [("red", (20, 10, 60, 50)), ("blue", (120, 40, 180, 90))]),
    ],
)
def test_exports_train_on_their_objects_and_ask_for_nothing_else(shapes, folder, expected):
    assert all(boxes(sample) == expected and not sample.captions for sample in read(shapes / folder)[0])
    data = module(train={"blocks": {"path": shapes / folder}}, batch_size=1)
    rows = [f"{prompt} {answer}" for _, prompt, answer in answers(data, batches(data, 30))]
    assert any("red" in text for text in rows) and not any("blocks" in text or "day1" in text for text in rows)
    data = module(test={"blocks": {"path": shapes / folder}}, codec="plain")
    # The 200 × 100 image lies in the middle of a square, so y gains 50.
    written = {"red": "red [0.100,0.300,0.300,0.500]", "blue": "blue [0.600,0.450,0.900,0.700]"}
    lines = sorted(written[name] for name, _ in expected)
    found = list(answers(data, data.test_dataloader()[0]))
    assert found and all(sorted(answer.removesuffix("<|im_end|>").split("\n")) == lines for *_, answer in found)
    assert not any("[0." in prompt or "blocks" in prompt for _, prompt, _ in found)


def test_label_studio_rows_train_on_their_transcriptions(shapes):
    [sample], *_ = read(shapes / "label_studio/min")
    words = [(word.text, word.box) for word in sample.words]
    assert words == [("OPEN", (10, 10, 50, 25)), ("DAILY", (10, 40, 50, 55))]
    data = module(train={"signs": {"path": shapes / "label_studio/min/export.json"}}, batch_size=1)
    [(_, prompt, answer)] = answers(data, batches(data, 1))
    assert answer.removesuffix("<|im_end|>").split() == ["OPEN", "DAILY"] and "OPEN" not in prompt


def test_cvat_tasks_in_folders_of_their_own_are_split_by_folder(tmp_path):
    content = '<annotations><image name="a.png" subset="default"/></annotations>'
    files = {f"{split}/images/default/a.png": IMAGE for split in ("train", "val")}
    [sample], *_ = read(tmp_path, files | {f"{n}/annotations.xml": content for n in ("train", "val")}, split="val")
    assert sample.image.path == str(tmp_path / "val/images/default/a.png")


def test_empty_kitti_labels_are_no_captions(tmp_path):
    [sample], *_ = read(tmp_path, {"image_2/a.png": IMAGE, "label_2/a.txt": ""})
    assert not sample.captions and not sample.objects


def test_a_label_is_one_category_however_its_accent_is_written(tmp_path):
    drawn = [shape("rectangle", [[1, 2], [9, 8]], label) for label in ("caf\u00e9", "cafe\u0301 ")]
    assert read(tmp_path, {"a.png": IMAGE, "a.json": labelme(*drawn)})[1].categories == ["caf\u00e9"]

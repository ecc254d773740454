"""COCO, VOC, YOLO and DOTA as CVAT, Roboflow and Label Studio write them, and masks that cannot be right."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from lit_mm.errors import DataError, LitMMError
from lit_mm.sources.parsing.run_lengths import mask_size
from tests.sources.earlier_keys import TURNED_COCO, TURNED_VOC
from tests.sources.examples import IMAGE
from tests.sources.examples.tool_exports import COCO, MASKED
from tests.sources.test_tool_exports import boxes, read

ROW = "0 0.5 0.5 0.5 0.2"


@pytest.mark.parametrize("files", [{"c.json": TURNED_COCO}, {"a.xml": TURNED_VOC}])
def test_a_box_that_cvat_rotated_is_oriented(tmp_path, files):
    [sample], _, _ = read(tmp_path, {"a.png": IMAGE, **files})
    assert boxes(sample) == [("cat", (17, 3, 23, 23))] and sample.objects[0].quad == (23, 3, 23, 23, 17, 23, 17, 3)


def test_only_a_sure_parent_is_dropped_from_the_categories(tmp_path):
    assert read(tmp_path / "sure", {"a.png": IMAGE, "c.json": COCO})[1].categories == ["cat"]
    flat = [{**category, "supercategory": "none"} for category in COCO["categories"]]
    files = {"a.png": IMAGE, "c.json": {**COCO, "categories": flat}}
    assert read(tmp_path / "flat", files)[1].categories == ["cat", "pets"]


def test_every_mask_of_pycocotools_is_accepted_and_none_of_another_area():
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width = rng.integers(1, 300, 2).tolist()
        pixels = np.asfortranarray((rng.random((height, width)) < rng.random() ** 6).astype(np.uint8))
        counts = coco_mask.encode(pixels)["counts"].decode()
        assert mask_size({"size": [height, width], "counts": counts}) == (width, height)
        with pytest.raises(DataError, match="counts sum to"):
            mask_size({"size": [height + 1, width], "counts": counts})


@pytest.mark.parametrize(
    ("size", "counts", "expected"),
    [
        ([30, 40], [1, 2], "sum to 3,"),
        ([30, 40], [1, 2, 1198], "sum to 1,201"),
        ([30, 40], "12", "sum to 3,"),
        ([30, 40], "12]U19", "sum to 1,211"),
        ([30, 40], "12]U", "compressed form"),
        ([30, 40], [-1, 1201], "whole numbers"),
        ([10**6, 10**6], [10**12], "cannot be 1000000×1000000"),
        ([40, 30], [1200], "the mask is 30×40, but a.png is 40×30"),
    ],
)
@pytest.mark.parametrize("stated", [{"width": 40, "height": 30}, {}])
def test_a_mask_that_does_not_cover_its_image_is_refused_when_indexed(tmp_path, size, counts, expected, stated):
    annotation = {**MASKED, "segmentation": {"size": size, "counts": counts}}
    content = {**COCO, "images": [{"id": 1, "file_name": "a.png", **stated}], "annotations": [annotation]}
    with pytest.raises(DataError, match=rf"c\.json, annotation 1: .*{expected}"):
        read(tmp_path, {"a.png": IMAGE, "c.json": content})


@pytest.mark.parametrize("name", ["ship", "0"])
def test_roboflows_oriented_export_is_read_as_dota_rows(tmp_path, name):
    files = {"data.yaml": f"path: ../datasets/x\ntrain: train/images\nnames:\n  0: {name}\n", "README.txt": "Ships"}
    files |= {"train/images/a_jpg.rf.1.jpg": IMAGE, "train/labelTxt/a_jpg.rf.1.txt": f"1 2 9 2 9 8 1 8 {name} 0"}
    for [sample], *_ in (read(tmp_path, files), read(tmp_path / "data.yaml")):
        assert boxes(sample) == [(name, (1, 2, 9, 8))] and sample.objects[0].quad


@pytest.mark.parametrize("last", ["names: [cat]\ntrain: *a11", "names: *a11", "names: [cat]\npath: *a11\ntrain: ."])
def test_yaml_aliases_that_expand_hugely_are_refused(tmp_path, last):
    lines = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)), last]
    with pytest.raises(DataError, match="aliases expand"):
        read(tmp_path, {"a.png": IMAGE, "a.txt": ROW, "data.yaml": "\n".join(lines)})


def test_yolo_names_surplus_columns_and_settings_but_not_its_lists(tmp_path):
    settings = "train: train.txt\ntest: ../test/images\nnc: 1\nnames: [cat]\ndownload: get.sh\n"
    files = {"data.yaml": settings, "train.txt": "images/a.png", "images/a.png": IMAGE, "labels/a.txt": f"{ROW} 0.9"}
    _, summary, told = read(tmp_path, files)
    assert set(summary.unused_fields) == {"download", "confidence"} and not summary.unused_files
    assert "the split test of data.yaml does not exist" in told
    with pytest.raises(DataError, match="test/images does not exist"):
        read(tmp_path, split="test")


def test_yolo_keypoints_are_not_taken_for_a_polygon_and_the_advice_works(tmp_path):
    files = {"a.png": IMAGE, "a.txt": f"{ROW} 0.4 0.5 2 0.6 0.5 1", "data.yaml": "names: [cat]\n"}
    with pytest.raises(DataError, match="add `kpt_shape`"):
        read(tmp_path, files)
    [sample], _, told = read(tmp_path, {"data.yaml": "names: [cat]\nkpt_shape: [2, 3]\n"})
    assert boxes(sample) == [("cat", (10, 12, 30, 18))] and "keypoints" in told


def test_label_studios_notes_must_agree_with_the_classes_unless_ignored(tmp_path):
    files = {"images/a.png": IMAGE, "labels/a.txt": ROW, "classes.txt": "cat\ndog\n"}
    files["notes.json"] = {"categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]}
    with pytest.raises(LitMMError, match=r"`ignore: \[notes.json\]`"):
        read(tmp_path, files)
    assert read(tmp_path, ignore=["notes.json"])[0][0].objects[0].category == "cat"

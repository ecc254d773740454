"""That there is none, or no more, is taught and scored only where the data says so."""

import json
import re

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.results import Prediction
from lit_mm.samples import Object
from tests.sources.examples import IMAGE, Example
from tests.sources.examples.tool_exports import KITTI_ROWS, cvat, labelme, result, shape, task
from tests.sources.test_tool_exports import boxes, read
from tests.support import answers, batches, coco, command, module, picture, train, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
END, NONE = "<|im_end|>", "There is none."
LEFT, RIGHT = [0, 0, 16, 24], [20, 0, 36, 24]


def lessons(entry, count=60, **options):
    """The key, the categories that the prompt names, and the supervised text of each training row."""
    data = module(train={"e": entry}, batch_size=count, group_by_length=False, **options)
    found = batches(data, 1)
    assert not found[0].skipped
    names = r"\b(?:cat|dog|fox)\b"
    return {(key[2:], tuple(sorted(re.findall(names, asked))), said) for key, asked, said in answers(data, found)}


def lvis(folder, images, version="v1"):
    """`images` has for each id its boxes, the categories that are absent, and those that are not all boxed."""
    names, records, annotations = ["cat", "dog", "fox"], [], []
    for key, (objects, absent, partly) in images.items():
        picture(folder / "train2017" / f"{key:012d}.jpg", seed=key)
        record = {"id": key, "coco_url": f"http://photos.invalid/train2017/{key:012d}.jpg"}
        file_names = {"v0.5": f"{key:012d}.jpg", "v0.5 of 2014": f"COCO_train2014_{key:012d}.jpg"}
        record |= {"file_name": file_names[version]} if version in file_names else {}
        record["neg_category_ids"] = list(map(names.index, absent))
        records.append(record | {"not_exhaustive_category_ids": list(map(names.index, partly))})
        for name, (x0, y0, x1, y1) in objects:
            annotations.append({"image_id": key, "category_id": names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]})
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    content = {"annotations": annotations, "images": records, "categories": categories}
    return {"path": str(write_json(folder / "lvis_train.json", content))}


@pytest.mark.parametrize("version", ["v1", "v0.5", "v0.5 of 2014"])
def test_lvis_teaches_none_and_the_end_only_for_what_was_checked(tmp_path, version):
    entry = lvis(tmp_path, {1: ([("cat", LEFT)], ["fox"], []), 2: ([("dog", LEFT)], [], ["dog"])}, version)
    found = lessons(entry | {"absent": 0.5})
    assert {(key, asked) for key, asked, said in found if NONE in said} == {("1", ("fox",))}
    ended = {(key, asked) for key, asked, said in found if said.endswith(END)}
    assert ended == {("1", ("fox",)), ("1", ("cat",)), ("1", ("cat", "fox"))}
    assert {said[:5] for key, _, said in found if key == "2"} == {"dog ["}


def test_fewshot_detection_and_rec_follow_the_same_rule(tmp_path):
    images = {1: ([("cat", LEFT)], ["fox"], []), 2: ([("dog", LEFT)], [], ["dog"]), 3: ([], [], [])}
    entry = lvis(tmp_path, images | {4: ([("fox", LEFT)], [], [])})
    found = lessons(entry | {"task": {"name": "fewshot_detection", "absent": 0.5}})
    ended = {(key, asked[0], said == NONE + END) for key, asked, said in found if said.endswith(END)}
    assert ended == {("1", "cat", False), ("1", "fox", True), ("4", "fox", False)}
    assert {key for key, *_ in lessons(entry | {"task": "rec"}, 8)} == {"1", "4"}
    assert {key for key, *_ in lessons(entry | {"task": "examples.new_task.Count"}, 8)} == {"1", "4"}


def voc(*objects):
    """Each object is a name, whether it is difficult, and its xmax."""
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>{}</xmax><ymax>9</ymax></bndbox>"
    one = "<object><name>{}</name><difficult>{}</difficult>" + box + "</object>"
    return f"<annotation>{''.join(one.format(*item) for item in objects)}</annotation>"


BOX = '<box label="cat" xtl="1" ytl="2" xbr="9" ybr="8"/>'
BRUSH = {"format": "rle", "rle": [0, 0], "brushlabels": ["dog"]}
VECTOR = {"vertices": [{"x": 1, "y": 2}], "closed": False, "vectorlabels": ["dog"]}
RECTANGLE = {"x": 10, "y": 10, "width": 50, "height": 50, "rectanglelabels": ["cat"]}
TABLE = "image,class,xmin,ymin,xmax,ymax,is_group_of\na.png,cat,1,2,9,8,0\n"
A_CAT_AND_AN_UNLISTED_DOG = {
    "difficult": {"a.xml": voc(("cat", 0, 9), ("dog", 1, 9))},
    "no area": {"a.xml": voc(("cat", 0, 9), ("dog", 0, 2))},
    "group": {"t.csv": TABLE + "a.png,dog,1,2,9,8,1\n"},
    "row of no area": {"t.csv": TABLE + "a.png,dog,1,2,1,8,0\n"},
    "cuboid": {"annotations.xml": cvat(BOX + '<cuboid label="dog" xtl1="1"/>')},
    "point": {"a.json": labelme(shape("rectangle", [[1, 2], [9, 8]]), shape("point", [[3, 3]], "dog"))},
    "vector": {"e.json": [task(result("rectanglelabels", RECTANGLE), result("vectorlabels", VECTOR, id="r2"))]},
    "brush": {"e.json": [task(result("rectanglelabels", RECTANGLE), result("brushlabels", BRUSH, id="r2"))]},
}


@pytest.mark.parametrize("kind", A_CAT_AND_AN_UNLISTED_DOG)
def test_what_cannot_be_listed_leaves_its_category_open(tmp_path, kind):
    files = {"a.png": IMAGE, **A_CAT_AND_AN_UNLISTED_DOG[kind]}
    [sample], _, _ = read(tmp_path, files)
    assert sample.checked_for(["cat", "dog", "fox"]) == ["cat", "fox"]
    if "no area" not in kind:
        ends = {(asked, said.endswith(END)) for _, asked, said in lessons({"path": str(tmp_path)}, 30)}
        assert {((), False), (("cat",), True)} <= ends <= {((), False), (("cat",), True), (("cat", "dog"), False)}


def test_a_row_without_a_box_opens_only_a_real_category(tmp_path):
    rows = TABLE + "b.png,cat,,,,,\nc.png,No finding,,,,,\n"
    samples, _, _ = read(tmp_path, {"a.png": IMAGE, "b.png": IMAGE, "c.png": IMAGE, "t.csv": rows})
    assert [sample.incomplete for sample in samples] == [(), ("cat",), ()]


@pytest.mark.parametrize("codec", ["plain", "thousandths", "pixels", "box_2d"])
def test_no_codec_closes_a_list_that_lacks_a_whole_category(tmp_path, codec):
    entry = coco(tmp_path, {1: [("cat", LEFT), ("dog", RIGHT, {"iscrowd": 1})], 2: [("cat", LEFT)]})
    said = {key: said for key, _, said in lessons(entry | {"named": 0}, 2, codec=codec)}
    assert said["2"] == said["1"] + ("]" if codec in ("pixels", "box_2d") else "") + END


@pytest.fixture
def crowds(tmp_path):
    return coco(tmp_path, {1: [("cat", LEFT)], **{key: [("cat", LEFT, {"iscrowd": 1})] for key in (2, 3, 4)}})


def test_an_image_of_crowds_alone_gives_way_in_training_and_is_no_fault(crowds):
    assert {key for key, *_ in lessons(crowds, 20)} == {"1"}
    assert "0 faults" in command("check", crowds["path"], "model=tiny")


def test_a_dataset_that_teaches_nothing_says_why(tmp_path):
    with pytest.raises(DataError, match="no box to list, and is not known to show none"):
        lessons(coco(tmp_path, {1: [("cat", LEFT, {"iscrowd": 1})]}), 1)


@pytest.mark.slow
def test_images_of_crowds_alone_are_evaluated(tmp_path, crowds):
    train(tmp_path / "run", "data=custom", f"+data.test.e.path={crowds['path']}", "mode=test", "data.batch_size=1")
    lines = [json.loads(line) for line in (tmp_path / "run/predictions/e.jsonl").read_text().splitlines()]
    assert [("error" in line, "loss" in line) for line in lines] == [(False, True)] + [(False, False)] * 3


def test_a_layout_says_no_objects_only_of_an_empty_image(tmp_path):
    entry = coco(tmp_path, {1: [("cat", LEFT)], 2: [("cat", LEFT, {"iscrowd": 1})], 3: []})
    [batch] = batches(module(train={"e": entry | {"task": {"name": "layout", "size": 32}}}, batch_size=3), 1)
    captions = dict(zip(batch.dataid, batch.caption, strict=True))
    assert captions == {"1": "An image with 1 cat.", "2": "An image.", "3": "An image with no objects."}


def test_a_region_that_nobody_annotated_stays_through_a_fewshot_phase(tmp_path):
    files = {"label_2/0.txt": KITTI_ROWS, "image_2/0.png": IMAGE}
    files |= {"label_2/1.txt": "Tram 0 0 0 1 2 9 8 1 1 1 1 1 1 0", "image_2/1.png": IMAGE}
    found = lessons({"path": Example("", files).write(tmp_path)}, 10, fewshot={"novel": ["Tram"]})
    assert found and not any(said.endswith(END) for *_, said in found)


def federated_map(path, results):
    """By LVIS's protocol: boxes of unchecked categories are dropped, as are unmatched ones of partly boxed ones."""
    content = json.loads(path.read_text())
    for number, item in enumerate(content["annotations"], 1):
        item |= {"id": number, "iscrowd": 0, "area": 1}
    truth, images = COCO(), {image["id"]: image for image in content["images"]}
    truth.dataset = content | {"info": {}}
    truth.createIndex()
    checked = {(item["image_id"], item["category_id"]) for item in content["annotations"]}
    checked |= {(key, number) for key, image in images.items() for number in image["neg_category_ids"]}
    kept = [item for item in results if (item["image_id"], item["category_id"]) in checked]
    evaluation = COCOeval(truth, truth.loadRes(kept), "bbox")
    evaluation.evaluate()
    for one in filter(None, evaluation.evalImgs):
        if one["category_id"] in images[one["image_id"]]["not_exhaustive_category_ids"]:
            one["dtIgnore"] |= one["dtMatches"] == 0
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, -1].mean()


def test_map_follows_the_federated_protocol(tmp_path):
    rng, names, images = np.random.default_rng(0), ["cat", "dog", "fox"], {}
    for key in range(1, 31):
        fates = list(zip(names, rng.choice(["boxed", "partly", "absent", "unknown"], 3), strict=True))
        boxed = [(name, LEFT) for name, fate in fates if fate in ("boxed", "partly")]
        images[key] = boxed, *([name for name, fate in fates if fate == wanted] for wanted in ("absent", "partly"))
    metric, results = MeanAveragePrecision(), []
    for batch in module(test={"e": lvis(tmp_path, images)}).test_dataloader()[0]:
        for target in batch.targets:
            said = [(name, np.add(box, rng.random(4) * 3)) for name in names for box in (LEFT, RIGHT)]
            scores = rng.random(len(said)).tolist()
            objects = tuple(Object(name, tuple(box.tolist())) for name, box in said)
            metric.update([Prediction("", objects, confidences=tuple(scores))], [target])
            for (name, box), score in zip(said, scores, strict=True):
                place = {"image_id": int(target.key[2:]), "category_id": names.index(name)}
                results.append(place | {"bbox": [*box[:2], *box[2:] - box[:2]], "score": score})
    assert len(results) == 180
    assert float(metric.compute()["map"]) == pytest.approx(federated_map(tmp_path / "lvis_train.json", results))


LABEL_FILES = {
    "yolo": ("images/{}.png", "labels/{}.txt", "0 0.5 0.5 0.2 0.2", {"classes.txt": "cat"}),
    "voc": ("JPEGImages/{}.png", "Annotations/{}.xml", voc(("cat", 0, 9)), {}),
    "kitti": ("image_2/{}.png", "label_2/{}.txt", "cat 0 0 0 1 2 9 8 1 1 1 1 1 1 0", {}),
    "dota": ("images/{}.png", "labelTxt/{}.txt", "1 2 9 2 9 8 1 8 cat 0", {}),
    "labelme": ("{}.png", "{}.json", labelme(shape("rectangle", [[1, 2], [9, 8]])), {}),
}


def partly_labelled(folder, format, labelled, total):
    image, label, content, more = LABEL_FILES[format]
    files = {image.format(n): IMAGE for n in range(total)} | {label.format(n): content for n in range(labelled)}
    return Example("", files | more).write(folder)


@pytest.mark.parametrize("format", LABEL_FILES)
def test_many_images_without_a_label_file_wait_for_the_users_word(tmp_path, format):
    entry = {"path": partly_labelled(tmp_path, format, 1, 4), "task": "detection", "format": format, "named": 0}
    with pytest.raises(ConfigError, match=r"3 of 4 images have no label file.*unlabelled: empty.*unlabelled: skip"):
        lessons(entry)
    assert {key for key, *_ in lessons(entry | {"unlabelled": "skip"}, 4)} == {"0"}
    empty = {key for key, _, said in lessons(entry | {"unlabelled": "empty"}, 4) if said == NONE + END}
    assert empty == {"1", "2", "3"}


@pytest.mark.parametrize(("format", "labelled", "total"), [("yolo", 57, 60), ("voc", 1, 2)])
def test_a_few_images_without_a_label_file_are_counted_and_left_out(tmp_path, format, labelled, total):
    entry = {"path": partly_labelled(tmp_path, format, labelled, total)}
    with pytest.warns(LitMMWarning, match=rf"images without a label file are left out \({total - labelled}\)"):
        data = module(train={"e": entry}, batch_size=total)
    assert {key for key, *_ in answers(data, batches(data, 1))} == {f"e/{n}" for n in range(labelled)}


def test_the_images_of_another_split_are_not_unlabelled(tmp_path):
    partly_labelled(tmp_path, "voc", 5, 9)
    lists = {"ImageSets/Main/train.txt": "0", "ImageSets/Main/val.txt": "1\n2\n3\n4"}
    for unlabelled in (None, "empty"):
        assert [sample.key for sample in read(tmp_path, lists, split="train", unlabelled=unlabelled)[0]] == ["0"]


CAT, DOG, FOX = "/m/01yrx", "/m/0bt9lr", "/m/0306r"
OPEN_IMAGES = {
    **{f"train/{name}.png": IMAGE for name in "abc"},
    "metadata/class-descriptions-boxable.csv": f"{CAT},Cat\n{DOG},Dog\n{FOX},Fox\n",
    "train-imagelabels.csv": "ImageID,Source,LabelName,Confidence\n"
    + f"a,verification,{DOG},0\na,verification,{CAT},1\nb,verification,{DOG},1.0\nc,verification,{FOX},0.0\n",
}
OPEN_BOXES = {
    "train-bbox.csv": "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
    + f"a,xclick,{CAT},1,0.1,0.5,0.2,0.6,0\nb,xclick,{DOG},1,0.1,0.5,0.2,0.6,0\n"
}


def test_open_images_labels_of_confidence_0_are_negatives(tmp_path):
    samples, _, told = read(tmp_path, OPEN_IMAGES)
    assert [(sample.captions, sample.absent) for sample in samples] == [(("Cat",), ("Dog",)), (("Dog",), ())]
    assert "only said to lack classes are left out (1)" in told and "Confidence" not in told


@pytest.mark.parametrize("path", ["", "train-bbox.csv"])
def test_open_images_boxes_take_their_negatives_from_the_labels_beside_them(tmp_path, path):
    Example("", OPEN_IMAGES | OPEN_BOXES).write(tmp_path)
    samples, _, _ = read(tmp_path / path)
    assert [sample.checked_for(["Cat", "Dog", "Fox"]) for sample in samples] == [["Cat", "Dog"], ["Dog"]]


def test_open_images_boxes_alone_deny_nothing(tmp_path):
    files = {name: content for name, content in (OPEN_IMAGES | OPEN_BOXES).items() if "imagelabels" not in name}
    assert [sample.checked_for(["Cat", "Dog", "Fox"]) for sample in read(tmp_path, files)[0]] == [["Cat"], ["Dog"]]


@pytest.mark.parametrize("options", [{}, {"box_format": "xyxy"}])
@pytest.mark.parametrize("field", ["boxes", "bbox"])
def test_all_boxes_of_a_dataset_have_one_unit(tmp_path, field, options):
    def dataset(name, *numbers):
        records = [{"image": "a.png", "categories": ["cat"], field: [box]} for box in numbers]
        samples, _, _ = read(tmp_path / name, {"a.png": IMAGE, "t.json": records}, **options)
        return [box for sample in samples for _, box in boxes(sample)]

    assert dataset("pixels", [30, 20, 38, 28], [0, 0, 1, 1]) == [(30, 20, 38, 28), (0, 0, 1, 1)]
    assert dataset("fractions", [0.75, 0.5, 1, 1], [0, 0, 1, 1]) == [(30, 15, 40, 30), (0, 0, 40, 30)]
    assert dataset("both", [30, 20, 38, 28], [0.75, 0.5, 1, 1]) == [(30, 20, 38, 28), (30, 15, 40, 30)]

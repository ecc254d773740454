"""Tables of boxes and classes, `box_format`, and what OCR tools and downloaders write."""

import io
import json
import random
import re
import warnings
from collections import Counter

import pytest
import yaml
from PIL import Image

from lit_mm.errors import ConfigError, DataError
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.parsing.box_formats import parse_box_format
from lit_mm.sources.source import Source
from lit_mm.tasks.prompts import default_prompts
from tests.sources.examples import IMAGE, Example
from tests.support import answers, batches, module, picture

TEXTS = [
    {"transcription": "one, two", "points": [[1, 2], [9, 3], [9, 8], [1, 7]], "difficult": False},
    {"transcription": "###", "points": [[1, 12], [9, 12], [9, 18], [1, 18]]},
]
PARSES = {"gt_parses": [{"question": "Q", "answer": "x"}, {"question": "Q", "answer": "y"}]}


def written(folder, files):
    return Example("", {"a.png": IMAGE, "b.png": IMAGE, **files}).write(folder)


def read(path, format=None, **options):
    """The format, the samples, and all that the user is told."""
    source = Source(path, **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found, _, index = open_source(source, format)
        vouch_for(source, index, chosen=format is not None)
    return found, list(index), " ".join(str(warning.message) for warning in told)


def boxes(samples):
    return [[(item.category, *(round(value, 3) for value in item.box)) for item in s.objects] for s in samples]


def advice(error):
    """Each setting that the message proposes."""
    return [yaml.safe_load(setting) for setting in re.findall(r"`(\w+: [^`]+)`", str(error.value))]


def png(size, colour):
    Image.new("RGB", size, colour).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


@pytest.mark.parametrize(
    "spec",
    ["xywh percent", "XYWH_percent", "percent,xywh", "xywh in %", ["xywh", "percent"], {"order": "xywh", "unit": "%"}],
)
def test_box_format_takes_the_natural_spellings(spec):
    assert str(parse_box_format(spec)) == "xywh percent"


@pytest.mark.parametrize("spec", ["", "xyz", "xywh xyxy", "xywh inches", 4, ["pixels", "percent"]])
def test_an_unclear_box_format_is_refused(spec):
    with pytest.raises(ConfigError, match="box_format must be"):
        parse_box_format(spec)


@pytest.mark.parametrize("unit", ["pixels", "fractions", "percent", "thousandths"])
@pytest.mark.parametrize("order", ["xyxy", "xywh", "cxcywh", "yxyx"])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_boxes_are_read_rightly_or_box_format_is_asked_for(tmp_path, order, unit, count):
    rng, size = random.Random(f"{order}{unit}{count}"), (320, 240)
    picture(tmp_path / "a.png", size)
    truth = [(*sorted(rng.sample(range(320), 2)), *sorted(rng.sample(range(240), 2))) for _ in range(count)]
    full = {"pixels": size, "fractions": (1, 1), "percent": (100, 100), "thousandths": (1000, 1000)}[unit]
    cells = []
    for left, right, top, bottom in truth:
        x0, x1, y0, y1 = *(x * full[0] / 320 for x in (left, right)), *(y * full[1] / 240 for y in (top, bottom))
        ways = {"xyxy": [x0, y0, x1, y1], "yxyx": [y0, x0, y1, x1], "xywh": [x0, y0, x1 - x0, y1 - y0]}
        cells.append(ways.get(order, [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]))
    rows = [{"file_name": "a.png", "objects": {"bbox": cells, "category": ["c"] * count}}]
    Example("", {"metadata.jsonl": rows}).write(tmp_path)
    expected = [[("c", left, top, right, bottom) for left, right, top, bottom in truth]]
    assert boxes(read(tmp_path, box_format=[order, unit])[1]) == expected
    if order == "yxyx" or (count < 40 and unit in ("percent", "thousandths")):
        return  # Nothing in a few numbers can show these.
    try:
        _, samples, told = read(tmp_path)
    except DataError as error:
        assert f"`box_format: {order} {unit}`" in str(error)
        assert count < 40 or unit in ("percent", "thousandths")
    else:
        assert boxes(samples) == expected and f"read as {order} {unit}" in told


TABLES = {
    "TensorFlow": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,40,30,cat,4,6,20,15\nb.png,40,30,,,,,\n",
    "sides": "image,label,x,y,width,height\na.png,cat,4,6,16,9\nb.png,,,,,\n",
    "centres": "image;class_name;cx;cy;w;h\na.png;cat;0.3;0.35;0.4;0.3\nb.png;;;;;\n",
    "Open Images": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.5,0.2,0.5\nb,,,,,\n",
    "RetinaNet": "b.png,,,,,\na.png,4,6,20,15,cat\n",
    "a cell": "image_id,class,bbox\na,cat,\"{'xmin': 4, 'ymin': 6, 'xmax': 20, 'ymax': 15}\"\nb,,\n",
    "nested": 'file_name,objects\na.png,"[{""x"": 4, ""y"": 6, ""w"": 16, ""h"": 9, ""label"": ""cat""}]"\nb.png,[]\n',
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_gives_each_image_its_boxes_and_an_empty_row_none(tmp_path, table):
    format, samples, told = read(written(tmp_path, {"t.csv": table}))
    assert format == "box_table" and "not used" not in told
    assert boxes(sorted(samples, key=lambda sample: sample.image.path)) == [[("cat", 4, 6, 20, 15)], []]


@pytest.mark.slow
def test_the_table_of_bccd_holds_the_boxes_of_its_xml_files(data):
    format, from_xml, _ = read(data / "bccd")
    table_format, from_table, _ = read(data / "bccd/test.csv")
    assert (format, table_format) == ("voc", "box_table")
    counts = [
        {s.image.path: Counter(item.category for item in s.objects) for s in found} for found in (from_xml, from_table)
    ]
    shared = counts[0].keys() & counts[1].keys()
    assert len(shared) > 10 and all(counts[0][image] == counts[1][image] for image in shared)
    assert boxes(from_table)[0][0] == ("WBC", 260, 177, 491, 376)


@pytest.mark.filterwarnings("ignore:.*not used")
def test_an_imagefolders_objects_ask_for_box_format_and_then_train(shapes):
    path = shapes / "hf_imagefolder/objects"
    with pytest.raises(DataError, match="`box_format: xywh pixels`"):
        read(path)
    data = module(test={"e": {"path": path, "box_format": "xywh pixels"}}, codec="plain")
    ((_, prompt, label),) = answers(data, data.test_dataloader()[0])
    assert boxes(read(path, box_format="xywh")[1]) == [[("0", 20, 10, 60, 50)]]
    # The 200 × 100 image lies in the middle of a square, so y gains 50.
    assert label == "0 [0.100,0.300,0.300,0.500]<|im_end|>" and "0.1" not in prompt


def test_an_imagefolders_text_trains_as_its_caption(shapes):
    data = module(train={"e": shapes / "hf_imagefolder/captions"}, batch_size=1)
    ((_, prompt, label),) = answers(data, batches(data, 1))
    assert label == "Two blocks.<|im_end|>" and "blocks" not in prompt
    assert any(text in prompt for text in default_prompts()["caption"])


def test_a_bbox_in_doubt_is_refused_unless_the_format_is_named_and_boxes_stay_corners(tmp_path):
    path = written(tmp_path, {"t.jsonl": [{"image": "a.png", "label": "cat", "bbox": [1, 2, 9, 8]}]})
    with pytest.raises(DataError, match="cannot tell how the boxes in bbox") as error:
        read(path)
    assert [boxes(read(path, **setting)[1]) for setting in advice(error)] == [
        [[("cat", 1, 2, 9, 8)]],
        [[("cat", 1, 2, 10, 10)]],
    ]
    _, samples, told = read(path, "layout")
    assert boxes(samples) == [[("cat", 1, 2, 9, 8)]] and "They are read as xyxy" in told
    _, samples, told = read(written(tmp_path, {"t.jsonl": [{"image": "a.png", "label": "cat", "boxes": [1, 2, 9, 8]}]}))
    assert boxes(samples) == [[("cat", 1, 2, 9, 8)]] and "box_format" not in told


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("image,label,xmin,ymin,xmax,ymax\na.png,object,1,2,9,8\n", {"box_format": "xywh"}),
        ("image,label,xmin,ymin,xmax,ymax,angle\na.png,object,1,2,9,8,30\n", {}),
        ("image,source,xmin,ymin,xmax,ymax\na.png,north,1,2,9,8\n", {}),
    ],
)
def test_the_advice_of_a_refused_table_works(tmp_path, table, options):
    path = written(tmp_path, {"t.csv": table})
    with pytest.raises(DataError) as error:
        read(path, **options)
    assert boxes(read(path, **advice(error)[-1])[1]) == [[("object", 1, 2, 9, 8)]]


def test_columns_name_the_category(tmp_path):
    path = written(tmp_path, {"t.csv": "image,source,xmin,ymin,xmax,ymax\na.png,north,1,2,9,8\n"})
    assert boxes(read(path, columns={"categories": "source"})[1]) == [[("north", 1, 2, 9, 8)]]


def test_box_format_is_never_ignored(tmp_path):
    with pytest.raises(ConfigError, match=r"the format dota .* Remove `box_format`"):
        read(written(tmp_path / "dota", {"a.txt": "1 2 9 2 9 8 1 8 ship 0\n"}), box_format="xywh")
    path = written(tmp_path / "hf", {"t.parquet": [{"image": "a.png", "caption": "one"}]})
    assert "`box_format` has no effect" in read(path, box_format="xywh")[2]


@pytest.mark.parametrize("format", ["layout", "hf"])
def test_parquet_rows_with_image_bytes_and_one_box_make_a_sample_per_image(tmp_path, format):
    red, blue = {"bytes": png((40, 20), "red")}, {"bytes": png((80, 40), "blue")}
    rows = [
        {"image": image, "label": name, "boxes": [0.1, 0.1, 0.5, 0.5]}
        for image, name in zip((red, blue, red), "xyz", strict=True)
    ]
    samples = read(written(tmp_path, {"t.parquet": rows}) / "t.parquet", format)[1]
    assert boxes(samples) == [[("x", 4, 2, 20, 10), ("z", 4, 2, 20, 10)], [("y", 8, 4, 40, 20)]]


@pytest.mark.parametrize("as_columns", [True, False])
def test_nested_class_labels_get_their_names(tmp_path, as_columns):
    import datasets

    inner = {
        "bbox": datasets.Sequence(datasets.Value("float32")),
        "category": datasets.ClassLabel(names=["cat", "dog"]),
    }
    features = datasets.Features(image=datasets.Image(), objects=datasets.Sequence(inner) if as_columns else [inner])
    objects = {"bbox": [[20, 2, 10, 8]], "category": [1]} if as_columns else [{"bbox": [20, 2, 10, 8], "category": 1}]
    columns = {"image": [Image.new("RGB", (40, 30))], "objects": [objects]}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    assert boxes(read(tmp_path)[1]) == [[("dog", 20, 2, 30, 10)]]


def test_the_boxes_beside_a_question_are_named_as_unused(tmp_path):
    row = {"image": "a.png", "question": "Q", "answer": "x", "label": "cat", "bbox": [1, 2, 3, 4]}
    _, (sample,), told = read(written(tmp_path, {"t.parquet": [row]}) / "t.parquet")
    assert (sample.question, sample.objects) == ("Q", ()) and "the fields label, bbox" in told


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "image,label\na.png,cat\nb.png,cat\nb.png,dog\n"},
        {"t.csv": "id,breed\na,cat\nb,\"['cat', 'dog']\"\n", "sample_submission.csv": "id,breed\na,dog\n"},
        {"_classes.csv": "filename, cat, dog\na.png, 1, 0\nb.png, 1, 1\n"},
        {"t.csv": "image,cat,dog\na,1.0,0.0\nb,1.0,1.0\n"},
    ],
)
def test_a_class_is_caption_and_category(tmp_path, files):
    format, samples, _ = read(written(tmp_path, files))
    assert (format, [sample.captions for sample in samples]) == ("label_table", [("cat",), ("cat, dog",)])
    assert [[item.category for item in sample.objects] for sample in samples] == [["cat"], ["cat", "dog"]]


def test_prediction_takes_all_images_of_a_folder_with_a_table(tmp_path):
    format, _, index = open_source(Source(written(tmp_path, {"t.csv": "image,label\na.png,cat\n"})), bare_images=True)
    assert (format, len(index)) == ("imagefolder", 2)


def test_the_advice_for_a_column_that_is_no_class_works(tmp_path):
    path = written(tmp_path, {"_classes.csv": "filename,cat,kind\na.png,1,tabby\n"})
    with pytest.raises(DataError, match="kind must be 0 or 1") as error:
        read(path)
    assert [read(path, **setting)[1][0].captions for setting in advice(error)] == [("cat",), ("tabby",)]


def test_ppocrlabels_folder_gives_words_and_names_its_other_files(tmp_path):
    files = {
        "Label.txt": f"set/b.png\t[]\nset/a.png\t{json.dumps([*TEXTS, {**TEXTS[0], 'key_cls': 'x'}])}\n",
        "fileState.txt": "/home/set/a.png\t1\n",
        "rec_gt.txt": "crop_img/a_crop_0.jpg\tone, two\n",
    }
    format, (empty, page), told = read(written(tmp_path / "set", files))
    assert (format, empty.words, page.image.path) == ("paddleocr", (), str(tmp_path / "set/a.png"))
    assert [(word.text, tuple(word.box), word.confidence) for word in page.words[:2]] == [
        ("one, two", (1, 2, 9, 8), None),
        ("###", (1, 12, 9, 18), 0),
    ]
    assert all(name in told for name in ("key_cls", "fileState.txt", "rec_gt.txt"))
    assert read(tmp_path / "set/rec_gt.txt")[1][0].captions == ("one, two",)


def test_paddleocr_labels_that_a_spreadsheet_has_quoted_are_no_captions(tmp_path):
    cell = json.dumps(TEXTS).replace('"', '""')
    format, (page,), _ = read(written(tmp_path, {"Label.txt": f'a.png\t"{cell}"\n'}))
    assert (format, [word.text for word in page.words]) == ("paddleocr", ["one, two", "###"])


@pytest.mark.parametrize("first", ["My boxes", "a.png,4,n/a,20,15,cat", "a.png,4,6,20,15,cat,0.9"])
def test_a_faulty_first_row_without_a_header_is_named(tmp_path, first):
    with pytest.raises(DataError, match=r"t\.csv, line 1: "):
        read(written(tmp_path, {"t.csv": f"{first}\nb.png,4e0,6,20,15,cat,\n"}))


def test_donuts_questions_train_as_questions(tmp_path):
    parses = {"gt_parses": [{"question": "Who?", "answer": "Ann"}, {"question": "When?", "answer": "May"}]}
    rows = [{"file_name": "a.png", "ground_truth": json.dumps(parses)}]
    path = Example("", {"a.png": IMAGE, "metadata.jsonl": rows}).write(tmp_path)
    data = module(train={"e": path}, batch_size=2)
    found = {re.search(r"Wh\w+\?", prompt)[0]: label for _, prompt, label in answers(data, batches(data, 1))}
    assert found["Who?"].startswith("Ann") and found["When?"].startswith("May")


@pytest.mark.parametrize("output", ["files", "webdataset", "parquet"])
def test_img2datasets_outputs_give_the_images_that_were_downloaded(tmp_path, output):
    good = {"caption": "one", "url": "u", "key": "000000000", "status": "success", "width": 40, "height": 30}
    failed = {**good, "caption": "two", "key": "000000001", "status": "failed_to_download"}
    members = {"000000000.jpg": png((40, 30), "red"), "000000000.txt": "one", "000000000.json": good}
    files = {
        "files": {f"00000/{name}": content for name, content in members.items()},
        "webdataset": {"00000.tar": members},
        "parquet": {"00000.parquet": [{**good, "jpg": members["000000000.jpg"]}, {**failed, "jpg": None}]},
    }[output]
    Example("", {"00000.parquet": [good, failed], "00000_stats.json": {"count": 2}, **files}).write(tmp_path)
    assert [(sample.captions, len(sample.images)) for sample in read(tmp_path)[1]] == [(("one",), 1)]


def test_a_tar_member_of_an_unknown_kind_is_named_until_it_is_ignored(tmp_path):
    members = {"a.png": "x", "a.txt": "one", "a.npy": "x", "a.json": {"caption": "another"}}
    path = Example("", {"s.tar": members}).write(tmp_path)
    assert "the fields *.npy, json.caption" in read(path)[2]
    assert read(path, ignore=["*.npy", "json.caption"])[2] == ""

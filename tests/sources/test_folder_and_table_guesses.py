"""Where a label is guessed from folders or columns: what is read, what is refused, and that the advice works."""

import io
import json
import re
import warnings

import pytest
import yaml
from PIL import Image

from lit_mm.errors import LitMMError
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, Example
from tests.sources.examples.tool_exports import labelme, shape
from tests.support import command, module

CLASSES = {"cat/a.png": IMAGE, "dog/b.png": IMAGE}
FLAT = {"a.png": IMAGE, "b.png": IMAGE}
HAM = "lesion_id,image_id,dx,dx_type,age\nL1,a,bkl,histo,80\nL2,b,nv,follow_up,3\n"


def mask(mode="L", format="PNG"):
    image = Image.new(mode, (40, 32))
    image.paste("white", (8, 8, 24, 16))
    image.save(saved := io.BytesIO(), format)
    return saved.getvalue()


def read(folder, files=None, format=None, **options):
    """The samples, and all that the user is told."""
    source = Source(Example("", files or {}).write(folder), **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        index = open_source(source, format)[2]
        vouch_for(source, index, chosen=format is not None)
    return list(index), " ".join(str(warning.message) for warning in told)


def captions(*arguments, **options):
    return sorted(caption for sample in read(*arguments, **options)[0] for caption in sample.captions)


def settings_in(message):
    return [yaml.safe_load(setting) for setting in re.findall(r"`(\w+: [^`]+)`", message)]


def refused(folder, files, **options):
    with pytest.raises(LitMMError) as error:
        read(folder, files, **options)
    return str(error.value), settings_in(str(error.value))


@pytest.mark.parametrize("photo", [IMAGE, mask("RGB")], ids=["photo", "drawing"])
@pytest.mark.parametrize(
    ("image", "name", "content"),
    [
        ("day/1_sat.png", "day/1_mask.png", mask()),
        ("day/1_sat.png", "day/1_mask.png", IMAGE),
        ("train/x1.png", "train_labels/x1_L.png", mask("RGB")),
        ("photos/img_1.png", "masks/mask_1.png", mask()),
        ("photos/img_1.png", "masks/mask_1.jpg", mask("RGB", "JPEG")),
        ("seg_data/photos/img_1.png", "seg_data/gt/1.png", mask()),
        ("leftImg8bit/aachen/a_0_leftImg8bit.png", "gtFine/aachen/a_0_gtFine_labelIds.png", mask()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_under_another_name_is_refused(tmp_path, photo, image, name, content):
    message, (ignoring, naming) = refused(tmp_path, {image: photo, name: content})
    assert name in message and [sample.image.name for sample in read(tmp_path, **ignoring)[0]] == [image]
    samples, told = read(tmp_path, **naming)
    assert len(samples) == 2 and f"seem to be masks are read as any other, as {name}" in told


def test_photos_of_masks_are_a_class(tmp_path):
    files = dict.fromkeys(("with_mask/mask_1.png", "bare/face_1.png", "label/jar_1.png"), IMAGE)
    assert captions(tmp_path, files) == ["bare", "label", "with_mask"]


def test_the_masks_of_another_split_stop_nothing(tmp_path):
    files = {"train/good/000.png": IMAGE, "test/crack/000.png": IMAGE, "ground_truth/crack/000_mask.png": mask()}
    assert captions(tmp_path, files, split="train") == ["good"]
    assert "000_mask.png" in refused(tmp_path, {}, split="test")[0]


@pytest.mark.parametrize("name", ["archive.zip", "cat/x.mp4", "cat/x.HEIC", "classes.txt"])
def test_files_that_hold_no_labels_are_only_named(tmp_path, name):
    samples, told = read(tmp_path, {**CLASSES, name: "cat\ndog\n"})
    assert [sample.captions for sample in samples] == [("cat",), ("dog",)] and f"not used: the files {name}" in told


@pytest.mark.parametrize("name", ["annotations.zip", "classes.txt"])
def test_an_archive_of_labels_or_a_list_of_other_names_is_refused(tmp_path, name):
    assert name in refused(tmp_path, {**CLASSES, name: "tabby\nterrier\n"})[0]


@pytest.mark.parametrize(
    ("folders", "split"),
    [
        (["seg_train/seg_train/cat", "seg_test/seg_test/cat"], None),
        (["seg_train/seg_train/cat", "seg_test/seg_test/cat"], "train"),
        (["xray/train/cat", "xray/xray/train/cat"], "train"),
        (["train/cat", "pets/train/cat"], "train"),
        (["train/cat", "test_v2/cat", "extra/cat"], "train"),
        (["train/north/cat", "val/south/cat"], "val"),
        (["day1/cat", "day2/cat"], None),
    ],
)
def test_one_class_in_several_places_keeps_its_name(tmp_path, folders, split):
    assert set(captions(tmp_path / "pets", {f"{name}/1.png": IMAGE for name in folders}, split=split)) == {"cat"}


@pytest.mark.parametrize(
    ("folders", "default", "other"),
    [
        (["Greek/character01", "Latin/character01"], "paths", "names"),
        (["script1/character01", "script2/character01"], "paths", "names"),
        (["day1/cat", "day2/cat"], "names", "paths"),
    ],
)
def test_the_warning_about_folders_of_one_name_says_how_to_get_the_other_reading(tmp_path, folders, default, other):
    expected = {"paths": folders, "names": [name.partition("/")[2] for name in folders]}
    (setting,) = settings_in(read(tmp_path, {f"{name}/1.png": IMAGE for name in folders})[1])
    assert captions(tmp_path) == expected[default] and captions(tmp_path, **setting) == expected[other]
    assert not read(tmp_path, **setting)[1]


def test_a_category_has_one_name_in_all_splits(tmp_path):
    files = {f"{name}/c01/1.png": IMAGE for name in ("train/Greek", "train/Latin", "val/Greek")}
    assert captions(tmp_path, files, split="val") == ["Greek/c01"]


@pytest.mark.parametrize(
    ("table", "right", "classes"),
    [
        (HAM, "dx", ["bkl", "nv"]),
        ("image_name,image_type,diagnosis\na,dermoscopic,nevus\n", "diagnosis", ["nevus"]),
        ("image,light_type,animal,xmin,ymin,xmax,ymax\na.png,dim,cat,1,2,9,8\n", "animal", ["cat"]),
    ],
)
def test_a_class_column_is_not_guessed_among_others(tmp_path, table, right, classes):
    message, (advised,) = refused(tmp_path, {**FLAT, "t.csv": table})
    assert right in message and advised == {"columns": {"categories": "FIELD"}}
    samples, _ = read(tmp_path, columns={"categories": right})
    assert [item.category for sample in samples for item in sample.objects] == classes
    assert (
        "the categories are taken from" in read(tmp_path, format="box_table" if "xmin" in table else "label_table")[1]
    )


@pytest.mark.parametrize(
    ("table", "label"),
    [
        ("image,label,topX,topY,bottomX,bottomY\na.png,red,2,1,6,5\n", "red"),
        ("ImageId,ClassId,EncodedPixels\na.png,1,29 12 46 24\n", "1"),
        ('image,label,where\na.png,red,"(2, 1), (6, 5)"\n', "red"),
    ],
)
def test_the_class_of_a_region_is_not_the_images(tmp_path, table, label):
    message, (advised,) = refused(tmp_path, {"a.png": IMAGE, "t.csv": table})
    assert "says where the label applies" in message and captions(tmp_path, **advised) == [label]
    assert "says where the label applies" in read(tmp_path, format="label_table")[1]


@pytest.mark.parametrize(
    ("table", "classes"),
    [
        ("image,license_type\ncat/a.png,BY\ndog/b.png,CC0\n", ["BY", "CC0"]),
        ("image,blurry,checked\ncat/a.png,0,1\ndog/b.png,1,1\n", ["blurry, checked", "checked"]),
    ],
)
def test_a_guessed_table_does_not_outrank_class_folders(tmp_path, table, classes):
    _, (folders, chosen) = refused(tmp_path, {**CLASSES, "meta.csv": table})
    assert captions(tmp_path, **folders) == ["cat", "dog"] and captions(tmp_path, **chosen) == classes
    assert "not from folders" in read(tmp_path, **chosen)[1]


def test_a_table_with_more_columns_beside_class_folders_offers_the_folders(tmp_path):
    table = "image,license_type,author\ncat/a.png,BY,x\ndog/b.png,CC0,y\n"
    assert captions(tmp_path, **refused(tmp_path, {**CLASSES, "meta.csv": table})[1][0]) == ["cat", "dog"]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_caption_with_its_crop_stays_a_caption(tmp_path, name):
    row = {"image": "a.png", "caption": "A dog", "x": 0, "y": 0, "width": 20, "height": 10, "type": "photo"}
    table = [row] if name == "t.parquet" else f"{','.join(row)}\n{','.join(map(str, row.values()))}\n"
    (sample,), told = read(tmp_path, {"a.png": IMAGE, name: table})
    assert (sample.captions, sample.objects) == (("A dog",), ()) and "type" in told


def test_captions_beside_labelled_boxes_are_named(tmp_path):
    table = "image,caption,label,xmin,ymin,xmax,ymax\na.png,A dog,dog,1,2,9,8\n"
    _, told = read(tmp_path, {"a.png": IMAGE, "t.csv": table})
    (sample,), _ = read(tmp_path, **settings_in(told)[0])
    assert (sample.captions, sample.objects) == (("A dog",), ())


def test_labelmes_grouped_rectangles_stay_apart_and_a_box_joins_its_outline(tmp_path):
    drawn = [
        *(shape("rectangle", corners, "red", group_id=0) for corners in ([[1, 2], [9, 8]], [[20, 12], [30, 18]])),
        shape("rectangle", [[0, 0], [4, 4]], "blue", group_id=0),
        shape("polygon", [[0, 0], [4, 0], [4, 4]], "blue", group_id=0),
    ]
    (sample,), told = read(tmp_path, {"a.png": IMAGE, "a.json": labelme(*drawn)})
    assert [item.box for item in sample.objects] == [(1, 2, 9, 8), (20, 12, 30, 18), (0, 0, 4, 4)]
    assert "stay separate" in told


def test_a_labelme_image_with_only_points_is_not_said_to_be_empty(tmp_path):
    (sample,), told = read(tmp_path, {"a.png": IMAGE, "a.json": labelme(shape("point", [[3, 3]], "nose"))})
    assert sample.checked_for(["nose", "hat"]) == ["hat"] and "'point' cannot be objects" in told
    with pytest.raises(LitMMError, match="needs objects"):
        module(train={"e": tmp_path})


def test_a_pattern_that_hides_a_folder_and_a_field_is_named(tmp_path):
    files = {"a.png": IMAGE, "text/x.bin": b"x", "t.jsonl": [{"image": "a.png", "text": "good", "title": "bad"}]}
    assert "hides the field `text` as well as text/x.bin. Write `text/`" in read(tmp_path, files, ignore="text")[1]
    (sample,), told = read(tmp_path, ignore=["text/", "title"])
    assert (sample.captions, told) == (("good",), "")
    assert not read(tmp_path, ignore=["text/", "text"])[1]


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
def test_check_repeats_the_warnings_of_set_up_and_fails_on_a_guess(tmp_path):
    path, report = Example("", {**FLAT, "t.csv": HAM}).write(tmp_path / "set"), tmp_path / "out.json"
    with pytest.raises(SystemExit):
        command("check", path, "--json", report)
    assert list(json.loads(report.read_text())["faults"]) == ["doubtful label"]
    entry = (f"+data.train.x.{setting}" for setting in (f"path={path}", "task=caption", "ignore=[agee]"))
    shown = command("check", "data=custom", *entry, "--json", report)
    guess, idle = json.loads(report.read_text())["warnings"]
    assert guess in shown and "train.x: the categories are taken from `dx_type`" in guess
    assert idle in shown and "`ignore` has agee" in idle


@pytest.mark.parametrize("format", [None, "captions"])
@pytest.mark.parametrize("images", [FLAT, {}])
@pytest.mark.parametrize("name", ["labels.xlsx", "Labels.XLS", "labels.ods"])
def test_a_damaged_or_older_workbook_is_refused_with_advice_that_works(name, images, format, tmp_path):
    Example("", {**images, name: b"PK\x03\x04"}).write(tmp_path)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(LitMMError, match=r"[Ss]ave it (again )?as \.xlsx"):
            source = Source(str(path))
            vouch_for(source, open_source(source, format)[2])
    saved = {**FLAT, "labels.csv": "image,caption\na.png,one\nb.png,two\n"}
    assert captions(tmp_path, saved, format) == ["one", "two"]


def test_a_saved_sheet_with_unknown_headers_gets_advice_on_those(tmp_path):
    files = {**FLAT, "labels.xlsx": b"PK\x03\x04", "labels.csv": "Foto,Beschreibung\na.png,one\nb.png,two\n"}
    message, _ = refused(tmp_path, files)
    assert "`columns: {image: Foto" in message and "workbook" not in message
    assert captions(tmp_path, columns={"image": "Foto", "caption": "Beschreibung"}) == ["one", "two"]

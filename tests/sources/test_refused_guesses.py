"""What could change a label is refused with advice that works, and all else that is not used is named."""

import ast
import json
import re
import warnings
import zipfile

import pytest
from PIL import Image

from lit_mm.errors import ConfigError, LitMMError, LitMMWarning
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, Example
from tests.support import answers, batches, chat, command, dump, module, write_json

CLASSES = {"cat/a.png": IMAGE, "dog/b.png": IMAGE}


def written(folder, files):
    return Example("", files).write(folder)


def labels(path, **keys):
    """The answers of a test entry, and its warnings."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        data = module(test={"e": {"path": path, **keys}})
        found = sorted(answer.removesuffix("<|im_end|>") for *_, answer in answers(data, data.test_dataloader()[0]))
    return found, [str(warning.message) for warning in told if warning.category is LitMMWarning]


def advice(path):
    """Why the entry is refused, and each `key: value` that the refusal suggests."""
    with pytest.raises(LitMMError) as refusal:
        module(test={"e": path})
    pairs = re.findall(r"`(\w+): ([^`]+)`", str(refusal.value))
    return str(refusal.value), [{key: ast.literal_eval(text) if text[0] == "[" else text} for key, text in pairs]


@pytest.mark.parametrize(
    "more",
    [
        {"cat/a.mat": b"1", "dog/b.mat": b"2"},
        {"labels.h5": b"1"},
        {f"cat/{number}.ann": "x" for number in range(9)},
        {"masks/a.png": IMAGE, "masks/b.png": IMAGE},
        {"cat/a_mask.png": IMAGE},
    ],
    ids=lambda more: next(iter(more)),
)
def test_folder_names_are_no_labels_beside_files_that_may_be(tmp_path, more):
    message, fixes = advice(written(tmp_path, {**CLASSES, **more, "README.txt": "Pets.", "LICENSE": "Free."}))
    assert next(iter(more)).rpartition(".")[2] in message and "README" not in message
    ignoring, naming = (labels(tmp_path, **fix) for fix in fixes)
    assert ignoring == (
        ["cat", "dog"],
        ["test.e: not used: the files LICENSE, README.txt. List them under `ignore` to silence this."],
    )
    assert {"cat", "dog"} <= set(naming[0])


def test_masks_are_told_by_their_pixels_and_namesakes_of_other_classes_are_not(tmp_path):
    written(tmp_path, {"cat/1.png": IMAGE, "dog/1.png": IMAGE})
    assert labels(tmp_path) == (["cat", "dog"], [])
    Image.new("P", (40, 30)).save(tmp_path / "dog/1.png")
    assert "dog/1.png" in advice(tmp_path)[0]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('{"objects": [{"name": "cat"}]}', "JSON"),
        ("[{'name': 'cat'}]", "JSON"),
        ("<regions><region>cat</region></regions>", "XML"),
        ("cat 12 30 40 55\ndog 1 2 3 4", "rows of numbers"),
        ("2\n12;30;40;55;1\n1;2;3;4;0", "rows of numbers"),
    ],
)
def test_an_annotation_does_not_become_a_caption_unless_the_user_says_so(tmp_path, text, kind):
    path = written(tmp_path, {"a.png": IMAGE, "c.jsonl": [{"image": "a.png", "caption": text}]}) / "c.jsonl"
    message, fixes = advice(path)
    assert f"c.jsonl, sample 1 (a.png): its caption is {kind}" in message
    assert [labels(path, **fix) for fix in (*fixes, {"format": "captions"})] == [([text], [])] * 2


@pytest.mark.parametrize("text", ["2024", "[1]", "Route 66, 1926 to 1985", "<3 this", "{sic} a cat", "1, 2, 3 and go"])
def test_captions_that_only_look_odd_are_captions(tmp_path, text):
    assert labels(written(tmp_path, {"a.png": IMAGE, "a.txt": text})) == ([text], [])


def test_one_odd_caption_among_hundreds_is_named_and_stops_nothing(tmp_path):
    rows = [{"image": "a.png", "caption": "A cat."}, *({"image": f"{n}.png", "caption": "A cat."} for n in range(200))]
    written(tmp_path, {"a.png": IMAGE, "c.jsonl": [*rows, {"image": "b.png", "caption": "1920 1080 16 9"}]})
    with pytest.warns(LitMMWarning, match=r"sample 202 \(b\.png\): its caption is rows of numbers.*1 of 202 samples"):
        module(train={"e": tmp_path / "c.jsonl"})


def test_coordinates_of_an_unknown_tool_do_not_become_the_json_to_extract(tmp_path):
    content = {"things": [{"title": "cat", "outline": [[1, 2], [3, 4], [5, 6]]}]}
    message, (fix,) = advice(written(tmp_path, {"a.png": IMAGE, "a.json": content}))
    assert "its JSON holds coordinates" in message and labels(tmp_path, **fix) == ([json.dumps(content)], [])


@pytest.mark.parametrize(
    ("answer", "more", "tag"),
    [("<bbox>", {}, "<bbox>"), ("It is <region1>.", {}, "<region1>"), ("Here: <mask>", {"masks": [[1, 2]]}, "<mask>")],
)
def test_a_placeholder_that_nothing_fills_is_refused(tmp_path, answer, more, tag):
    path = write_json(tmp_path / "c.json", [chat("Where?", answer, id="x", **more)])
    message, (fix,) = advice(path)
    assert f"sample 1 (x): the placeholder {tag} would be trained on as text" in message
    found, told = labels(path, **fix)
    assert found == [answer] and not any(tag in line for line in told)
    assert any(tag in line for line in labels(path, task="chat")[1])


def test_tags_that_are_the_subject_of_a_chat_stay_text(tmp_path):
    answer = "Use <br>, or <audio>a.ogg</audio> in a List<String>."
    assert labels(write_json(tmp_path / "c.json", [chat("How?", answer)])) == ([answer], [])


def test_unused_fields_and_files_are_one_line_and_ignore_or_a_use_silences_them(tmp_path):
    rows = [{"id": n, "image": "a.png", "question": "Q", "answer": "A", "level": 1, "meta": {"by": "x"}} for n in "12"]
    written(tmp_path, {"a.png": IMAGE, "q.jsonl": rows, "spare.png": IMAGE, **{f"logs/{n}.log": "x" for n in range(4)}})
    (line,) = labels(tmp_path)[1]
    assert line.startswith("test.e: not used: the fields level, meta; the files spare.png, logs/*.log (4).")
    assert labels(tmp_path, ignore=["meta", "logs", "spare.png"], report_by="Level") == (["A", "A"], [])
    assert labels(tmp_path / "q.jsonl", ignore=["level", "meta", "levle"])[1] == [
        "test.e: `ignore` has levle, which matches no field or file."
    ]
    with pytest.warns(LitMMWarning, match="not used: the fields level; the files spare.png"):
        dump(tmp_path, "--ignore", "meta", "*.log")
    shown = command("check", tmp_path, "--json", tmp_path / "out.json")
    assert re.search(r"train.data +field +meta +2", shown) and "0 faults" in shown
    assert json.loads((tmp_path / "out.json").read_text())["unused"]["train.data"] == {
        "fields": {"level": 2, "meta": 2},
        "files": {"spare.png": 1, "logs/*.log": 4},
    }
    with pytest.raises(ConfigError, match="ignore must list fields and files"):
        labels(tmp_path, ignore=True)


def test_the_files_of_other_splits_are_not_named(data):
    unused = open_source(Source(data / "bccd", split="train"))[2].summary.unused_files
    assert unused and not any(name.endswith((".xml", ".jpg")) for name in unused)


def test_silencing_a_field_does_not_stop_a_resume_and_a_changed_flag_does(tmp_path):
    def records(flag):
        first = chat("Q", "A", "Sure?", "Yes", source="x")
        first["conversations"][1]["loss"] = flag
        return write_json(tmp_path / "c.json", [first, chat("Hi", "Hello", source="y")])

    with pytest.warns(LitMMWarning, match="not used: the fields source"):
        data = module(train={"e": records(True)})
    batches(data, 1)
    silenced, changed = (
        module(train={"e": {"path": tmp_path / "c.json", "ignore": "source"}}),
        module(train={"e": {"path": records(False), "ignore": "source"}}),
    )
    for other in (silenced, changed):
        other.load_state_dict(data.state_dict())
    assert batches(silenced, 1)[0].keys == batches(data, 1)[0].keys
    with pytest.raises(ConfigError, match="the data has changed since the checkpoint"):
        batches(changed, 1)


def test_where_folder_names_collide_the_category_is_the_path(data, tmp_path):
    with zipfile.ZipFile(data / "omniglot/images_background_small1.zip") as archive:
        archive.extractall(tmp_path)
    for path in (tmp_path, tmp_path / "images_background_small1"):
        summary = open_source(Source(path))[2].summary
        assert (summary.size, len(summary.categories)) == (2720, 136)
        assert {"Greek/character01", "Latin/character01"} <= set(summary.categories)


def test_the_same_class_in_two_splits_is_one_category(tmp_path):
    files = {f"{split}/{name}": IMAGE for split in ("train_images", "val") for name in CLASSES}
    assert open_source(Source(written(tmp_path, files)))[2].summary.categories == ["cat", "dog"]

"""A guess must explain its record: it is read rightly, or refused with a line that reads it rightly."""

import base64
import csv
import io
import json
import random
import re

import pytest
import yaml

from lit_mm.errors import LitMMError
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, Example
from tests.support import answers, module, picture

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
KINDS = ["t.jsonl", "t.csv", "t.parquet"]
LEFT, RIGHT = [4, 2, 10, 12], [24, 14, 12, 10]
"""As x, y, width and height. No other order keeps both inside the image."""
CORNERS = [(4, 2, 14, 14), (24, 14, 36, 24)]


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in row.items()} for row in rows
    )
    return text.getvalue()


def written(folder, rows, name="t.jsonl", **more):
    content = table(rows) if name.endswith(".csv") else rows
    return Example("", {"a.png": IMAGE, "b.png": IMAGE, name: content, **more}).write(folder) / name


def seen(*rows):
    return [{"image": "a.png", **row} for row in rows]


def read(path, **keys):
    source = Source(str(path), **keys)
    index = open_source(source)[2]
    vouch_for(source, index)
    return list(index)


def refusal(path, **keys):
    """The message, and each setting that it spells out."""
    with pytest.raises(LitMMError) as error:
        read(path, **keys)
    return str(error.value), [yaml.safe_load(line) for line in re.findall(r"`(\w+: [^`]+)`", str(error.value))]


def taught(sample):
    if sample.turns:
        return tuple(turn.text for turn in sample.turns)
    if sample.question is not None:
        return (sample.question, *(answer.text for answer in sample.answers))
    boxes = [(item.category or item.phrases[0], item.box) for item in sample.objects if item.box]
    return tuple(boxes) or sample.captions


def trained(path, **keys):
    """The text of each sample of a test entry, and its answer."""
    data = module(test={"e": {"path": path, **keys}})
    found = [(batch.keys, batch) for batch in data.test_dataloader()[0]]
    prompts = " ".join(data.tokenizer.decode(row) for _, batch in found for row in batch.input_ids)
    return prompts, [answer.removesuffix("<|im_end|>") for *_, answer in answers(data, data.test_dataloader()[0])]


TWO = [("Who?", "Ann"), ("Where?", "Rome")]
LAYOUTS = {
    "a label beside questions": (seen(*({"text": q, "label": a} for q, a in TWO)), TWO),
    "a label beside a text": (seen({"text": "Name it", "label": "cat"}), [("Name it", "cat")]),
    "an answer beside a text": (seen({"text": "Count them", "answer": "2"}), [("Count them", "2")]),
    "true and false captions": (
        seen({"caption": "A cat.", "label": "true"}, {"caption": "A dog.", "label": "false"}),
        [("A cat.", "true"), ("A dog.", "false")],
    ),
    "a statement beside a class": (seen({"sentence": "It is red.", "label": "False"}), [("It is red.", "False")]),
    "an instruction beside a class": (seen({"instruction": "Name it.", "label": "cat"}), [("Name it.", "cat")]),
    "an answer of another name": (seen({"query": "Who?", "label": ["Ann"]}), TWO[:1]),
    "a problem and its solution": (seen({"problem": "Who?", "solution": "Ann", "source": "a b c"}), TWO[:1]),
    "a prompt and a ground truth": (seen({"prompt": "Who?", "ground_truth": "Ann"}), TWO[:1]),
    "parallel lists": (seen({"title": "A book", "questions": ["Who?", "Where?"], "answers": ["Ann", "Rome"]}), TWO),
    "a list of objects": (seen({"qa": [{"question": q, "answer": a} for q, a in TWO]}), TWO),
    "a list named like a wrapper": (seen({"questions": [{"q": q, "a": a} for q, a in TWO]}), TWO),
    "boxes by an id": (
        [{"ID": "a", "gt": [{"tag": "cup", "fbox": LEFT}, {"tag": "pot", "fbox": RIGHT}]}],
        [(("cup", CORNERS[0]), ("pot", CORNERS[1]))],
    ),
    "a prompt alone": (seen({"prompt": "a cat in space", "seed": 7}), [("a cat in space",)]),
    "unknown names": ([{"photo": "a.png", "alt": "a cat on a mat", "source": "a b c"}], [("a cat on a mat",)]),
    "described boxes": (
        seen({"bbox": LEFT, "sentences": ["the cup"]}, {"bbox": RIGHT, "sentences": ["the pot"]}),
        [(("the cup", CORNERS[0]),), (("the pot", CORNERS[1]),)],
    ),
    "boxes of another name": (
        seen({"label": "cup", "bounding_box": LEFT}, {"label": "pot", "bounding_box": RIGHT}),
        [(("cup", CORNERS[0]), ("pot", CORNERS[1]))],
    ),
    "nested boxes": (
        seen({"found": [{"name": "cup", "box": LEFT}, {"name": "pot", "box": RIGHT}]}),
        [(("cup", CORNERS[0]), ("pot", CORNERS[1]))],
    ),
}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_refusal_shows_the_fields_and_its_first_line_reads_them_rightly(tmp_path, layout, name):
    rows, expected = LAYOUTS[layout]
    message, fixes = refusal(path := written(tmp_path, rows, name))
    assert all(f"{field}=" in message for field in rows[0])
    assert list(map(taught, read(path, **fixes[0]))) == expected


def test_popes_questions_are_asked_and_never_become_labels(tmp_path):
    pairs = [("Is there a cup?", "yes"), ("Is there a dog?", "no")]
    rows = seen(*({"question_id": n, "text": text, "label": label} for n, (text, label) in enumerate(pairs)))
    path = written(tmp_path, "".join(json.dumps(row) + "\n" for row in rows), "pope.json")
    message, (fix,) = refusal(path)
    prompts, labels = trained(path, **fix)
    assert "text='Is there a cup?', label='yes'" in message
    assert labels == ["yes", "no"] and all(question in prompts for question, _ in pairs)
    assert "`text` holds questions" in refusal(path, ignore="label")[0]
    with pytest.raises(LitMMError, match=r"columns: {question: text, answer: label}"):
        trained(path, task="vqa")


@pytest.mark.parametrize("name", KINDS)
def test_what_is_pointed_at_is_no_class_of_the_image(tmp_path, name):
    rows = seen({"points": [{"x": 20.0, "y": 30.0}], "label": "cup"}, {"points": [], "label": "dog"})
    message, fixes = refusal(written(tmp_path, rows, name))
    assert "`points` says where the label applies" in message and not fixes


@pytest.mark.parametrize("order", [1, -1])
def test_an_image_cell_is_base64_or_the_index_of_the_row_that_has_it(tmp_path, order):
    text = base64.b64encode(picture(tmp_path / "x.jpg").read_bytes()).decode()
    rows = [
        {"index": 7, "question": "Which?", "A": "red", "B": "blue", "answer": "B", "image": text},
        {"index": 1007, "question": "Which?", "A": "blue", "B": "red", "answer": "A", "image": 7},
    ]
    (path := tmp_path / "t.tsv").write_text(table(rows[::order], "\t"))
    first, second = read(path)
    assert first.image == second.image and trained(path)[1] == ["B", "A"][::order]
    path.write_text(table([{"index": 0, "image": text, "question": "Which?", "answer": str(["blue"] * 3)}], "\t"))
    assert trained(path)[1] == ["blue"]


@pytest.mark.parametrize("name", ["t.json", *KINDS])
def test_each_instruction_is_asked_and_answered_by_its_box(tmp_path, name):
    targets = [("press play", LEFT), ("press stop", RIGHT)]
    rows = [{"img_filename": "a.png", "bbox": box, "instruction": text, "data_type": "icon"} for text, box in targets]
    _, (fix, *_) = refusal(path := written(tmp_path, rows, name))
    assert fix == {"columns": {"image": "img_filename", "phrase": "instruction"}}
    expected = [((text, box),) for (text, _), box in zip(targets, CORNERS, strict=True)]
    assert list(map(taught, read(path, **fix))) == list(map(taught, read(path, **fix, box_format="xywh"))) == expected


def test_instructions_with_corners_in_fractions_need_only_the_phrase(tmp_path):
    cell = {"bytes": picture(tmp_path / "x.png").read_bytes(), "path": None}
    boxes = {"press play": [0.1, 0.1, 0.3, 0.5], "press stop": [0.6, 0.4, 0.9, 0.9]}
    rows = [{"bbox": box, "instruction": text, "data_type": "icon", "image": cell} for text, box in boxes.items()]
    _, (fix,) = refusal(path := written(tmp_path, rows, "t.parquet"))
    assert [sample.objects[0].box for sample in read(path, **fix)] == [(4, 3, 12, 15), (24, 12, 36, 27)]
    assert all(text in trained(path, **fix)[0] for text in boxes)


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_problems_for_reinforcement_learning_have_their_answers(tmp_path, name):
    plain = written(tmp_path / "a", [{"images": ["a.png"], "problem": "<image>How many?", "answer": "2"}], name)
    assert list(map(taught, read(plain))) == [("<image>How many?", "2")]
    turns = [{"role": "user", "content": "<image>How many?"}]
    reward = {"reward_model": {"style": "rule", "ground_truth": "2"}, "extra_info": {"index": 0}}
    path = written(tmp_path / "b", [{"images": ["a.png"], "prompt": turns, **reward}], name)
    _, (fix,) = refusal(path)
    assert fix == {"columns": {"answer": "reward_model.ground_truth"}}
    for question in ({}, {"question": "prompt"}, {"question": "prompt.0.content"}):
        assert list(map(taught, read(path, columns=fix["columns"] | question))) == [("<image>How many?", "2")]
    with pytest.raises(LitMMError, match=r"reward_model\.ground_truth"):
        module(train={"e": {"path": path, "task": "chat"}})
    module(predict={"e": path}).setup("predict")
    path = written(tmp_path / "c", [{"images": ["a.png"], "messages": turns, "solution": "2"}], name)
    assert trained(path, **refusal(path)[1][0])[1] == ["2"]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "label",
    [{"caption": "A cat."}, {"label": "cat"}, {"question": "Who?", "answer": "Ann"}, {"label": "cup", "bbox": RIGHT}],
    ids=lambda label: "-".join(label),
)
def test_harmless_fields_change_nothing_and_a_low_score_is_refused(tmp_path, label, name):
    harmless = {
        **{"id": 1, "url": "http://a.invalid/?x=1", "license": "CC BY 4.0", "copyright": "Who knows?", "points": 0},
        **{"question_type": "what", "answer_type": "open", "prompt_id": 3, "similarity": 0.2, "aesthetic_score": 0.1},
        **{"region": "EU", "confidence": 0.9, "is_foil": False, "iscrowd": 0, "output": "b.png"},
        **{"meta": {"source": "web", "tags": ["a"], "score": 0}},
    }
    options = {"box_format": "xywh"} if "bbox" in label else {}
    expected = list(map(taught, read(written(tmp_path / "plain", seen(label), name), **options)))
    assert list(map(taught, read(written(tmp_path / "more", seen(label | harmless), name), **options))) == expected
    for field, value in {"score": 0.2, "is_correct": False, "is_foil": True}.items():
        message, fixes = refusal(path := written(tmp_path / field, seen({**label, field: value}), name), **options)
        assert f"`{field}` speaks against the label" in message
        assert list(map(taught, read(path, **fixes[-1], **options))) == expected


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("field", "true", "false"), [("label", 1, 0), ("match", "yes", "no"), ("is_foil", False, True)]
)
def test_the_refusal_of_false_captions_says_how_to_keep_the_true_ones(tmp_path, field, true, false, name):
    path = written(tmp_path, seen({"caption": "A dog.", field: false}, {"caption": "A cat.", field: true}), name)
    (only,) = [fix["where"] for fix in refusal(path)[1] if "where" in fix]
    assert trained(path, where=only)[1] == ["A cat."]


def test_a_chat_and_a_coco_caption_that_are_marked_as_wrong_are_refused(tmp_path):
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann"}]
    assert "`correct` speaks against" in refusal(written(tmp_path, seen({"messages": turns, "correct": False})))[0]
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "caption": "A", "foil": True}]}
    _, (fix,) = refusal(path := written(tmp_path, coco, "c.json"))
    assert read(path, **fix)[0].captions == ("A",)


def test_a_few_captions_that_ask_and_numbered_classes_are_no_signs(tmp_path):
    rows = [{"image": f"{n}.png", "caption": "Why?" if n < 3 else "A cat.", "label": n} for n in range(10)]
    assert len(read(written(tmp_path, rows))) == 10


@pytest.mark.parametrize("places", [range(2100, 2140), range(2003, 2900, 13)])
def test_questions_far_down_in_a_file_are_found(tmp_path, places):
    rows = seen(*({"caption": "A cat.", "question": "Who?" if n in places else None} for n in range(2900)))
    rows[0].pop("question")
    assert "`question` seems to hold what is asked" in refusal(written(tmp_path, rows))[0]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("numbers", [("", "2", "3"), ("_1", "_2", "_3")])
def test_each_question_of_a_wide_table_is_asked(tmp_path, numbers, name):
    fields = [f"{role}{number}" for number in numbers for role in ("question", "answer")]
    cells = [*TWO[0], *TWO[1], "", ""], ["Why?", "Rain", "", "", "When?", "Now"]
    path = written(tmp_path, seen(*(dict(zip(fields, row, strict=True)) for row in cells)), name)
    assert list(map(taught, read(path))) == [*TWO, ("Why?", "Rain"), ("When?", "Now")]


@pytest.mark.parametrize("zero", ["0", "0.00E+00", "FALSE"])
def test_a_confidence_of_0_denies_its_class_however_it_is_written(tmp_path, zero):
    rows = seen({"label": "cat", "confidence": "1.00E+00"}, {"label": "dog", "confidence": zero})
    (sample,) = read(written(tmp_path, rows, "t.csv"))
    assert (sample.captions, sample.absent) == (("cat",), ("dog",))
    rows[1]["confidence"] = "2.5E-02"
    assert "`confidence` speaks against" in refusal(written(tmp_path, rows, "t.csv"))[0]


def test_vocs_names_that_look_alike_are_one_category(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("thé vert", "the\u0301\u00a0vert"))
    Example("", {"a.png": IMAGE, "a.xml": f"<annotation>{objects}</annotation>"}).write(tmp_path)
    assert read(tmp_path)[0].present == {"thé vert"}


def test_a_class_with_its_code_is_no_sign(tmp_path):
    assert read(written(tmp_path, seen({"label": "cat", "target": 3}), "t.csv"))[0].captions == ("cat",)


def test_flags_beside_boxes_are_read_or_refused_with_their_role(tmp_path):
    path = written(tmp_path, seen({"boxes": CORNERS, "labels": ["cup", "pot"], "iscrowd": [0, 1], "angle": "front"}))
    assert read(path)[0].checked_for(["cup", "pot"]) == ["cup"]
    boxes = [{"tag": "cup", "fbox": LEFT, "extra": {"n": 0}}, {"tag": "pot", "fbox": RIGHT, "extra": {"ignore": 1}}]
    path = written(tmp_path, seen({"gt": boxes[:1]}, {"gt": boxes}))
    message, (fix, _) = refusal(path, **refusal(path)[1][0])
    assert "`gt.extra.ignore` marks" in message and fix["columns"]["difficult"] == "gt.extra.ignore"
    assert [sample.checked_for(["cup", "pot"]) for sample in read(path, **fix)] == [["cup", "pot"], ["cup"]]


def coco(annotations, names, **image):
    return {
        "images": [{"id": 1, "file_name": "a.png", **image}],
        "annotations": [{"image_id": 1, **annotation} for annotation in annotations],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
    }


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (coco([{"category_id": 0, "bbox": LEFT}, {"category_id": 1, "bbox": RIGHT}], ["cup", "ignored regions"]), {}),
        (seen({"boxes": CORNERS, "labels": ["cup", "ignore"]}), {}),
        (
            seen({"ann": {"bboxes": CORNERS[:1], "labels": ["cup"], "bboxes_ignore": CORNERS[1:]}}),
            {"columns": {"boxes": "ann.bboxes", "categories": "ann.labels"}, "box_format": "xyxy"},
        ),
    ],
)
def test_a_region_to_ignore_is_no_category_and_leaves_none_checked(tmp_path, content, keys):
    index = open_source(Source(str(written(tmp_path, content, "t.json")), **keys))[2]
    assert [(item.category, item.box) for item in index[0].objects] == [("cup", CORNERS[0]), ("", CORNERS[1])]
    assert index[0].checked_for(["cup", "pot"]) == [] and set(index.summary.categories) <= {"cup", ""}


def test_the_boxes_of_a_captions_words_are_not_all_objects(tmp_path):
    boxes = [{"category_id": 0, "bbox": box, "tokens_positive": [[0, 3]]} for box in (LEFT, RIGHT)]
    path = written(tmp_path, coco(boxes, ["object"], caption="cup and pot", tokens_negative=[]), "t.json")
    _, (fix,) = refusal(path)
    (sample,) = read(path, **fix)
    assert [item.box for item in sample.objects] == CORNERS and sample.checked_for(["object"]) == []


def test_rows_of_eight_numbers_without_a_text_are_no_words(tmp_path):
    Example("", {"images/a.png": IMAGE, "annotations/a.txt": "4,2,10,12,1,4,0,0\n9,9,5,5,0,0,0,0,\n"}).write(tmp_path)
    assert "cannot tell the format of annotations/a.txt" in refusal(tmp_path)[0]


def test_questions_without_field_names_are_no_captions(tmp_path):
    Example("", {"a.png": IMAGE, "a.txt": "Is it red? Say yes or no.\tYes\n"}).write(tmp_path)
    assert "a.txt: it holds questions" in refusal(tmp_path)[0]


def test_a_file_that_gives_no_sample_is_refused_beside_others_and_alone(tmp_path):
    written(tmp_path, seen({"label": "cat"}), "one.csv", **{"two.csv": "image,label\nb.png,\n"})
    message, (fix,) = refusal(tmp_path)
    assert "two.csv: it gives no sample" in message and len(read(tmp_path, **fix)) == 1
    assert re.search("no samples.*without a class.*label=''", refusal(tmp_path / "two.csv")[0])


def test_lists_of_questions_read_as_their_rows_do(tmp_path):
    rng = random.Random(0)
    groups = [[(f"Q{n}.{k}?", f"A{rng.randrange(99)}", k) for k in range(rng.randrange(4))] for n in range(1, 20)]
    groups[0] = [("First?", "Yes", 0)]
    nested = seen(*({"qa": [{"q": q, "to": {"a": a}, "level": k} for q, a, k in group]} for group in groups))
    parallel = seen(
        *({name: [row[n] for row in group] for n, name in enumerate(("q", "a", "level"))} for group in groups)
    )
    for name in KINDS:
        for rows, head, answer in ((nested, "qa.", "qa.to.a"), (parallel, "", "a")):
            found = read(
                written(tmp_path / f"{head}{name}", rows, name), columns={"question": f"{head}q", "answer": answer}
            )
            assert [(*taught(s), s.fields[f"{head}level"]) for s in found] == [row for g in groups for row in g]
            assert len({sample.key for sample in found}) == len(found)


def test_a_number_picks_one_item_and_lists_of_unlike_length_are_refused(tmp_path):
    path = written(tmp_path, seen({"qa": [{"question": q, "answer": a} for q, a in TWO]}))
    assert list(map(taught, read(path, columns={"question": "qa.1.question", "answer": "qa.1.answer"}))) == TWO[1:]
    path = written(tmp_path, seen({"question": ["Who?", "Where?"], "answer": ["Ann"]}))
    assert "line 1: its 2 questions do not match the 1 items of `answer`" in refusal(path)[0]


@pytest.mark.parametrize(
    ("codes", "name", "content"),
    [
        (("/m/01a", "/m/02b"), "metadata/classes.csv", "/m/01a,cat\n/m/02b,hot dog\n"),
        (("/m/01a", "/m/02b"), "meta/v7-class-descriptions.csv", "LabelName,DisplayName\n/m/01a,cat\n/m/02b,hot dog\n"),
        (("0", "1"), "meta/classes.txt", "cat\nhot dog\n"),
        (("1", "2"), "classes.txt", "1 cat\n2 hot dog\n"),
        (("0", "1"), "meta/labels.csv", "id,name\n0,cat\n1,hot dog\n"),
        (("0", "1"), "label_to_name_map.json", {"0": "cat", "1": "hot dog"}),
        (("0", "1"), "class_names.json", ["cat", "hot dog"]),
        (("1", "2"), "label_map.pbtxt", "item {\n id: 1\n name: 'cat'\n}\nitem {\n name: \"hot dog\"\n id: 2\n}\n"),
    ],
)
def test_a_list_of_classes_names_the_codes(tmp_path, codes, name, content):
    rows = [{"image": image, "label": code} for image, code in zip(("a.png", "b.png"), codes, strict=True)]
    path = written(tmp_path, rows, "t.csv", **{"class_weights.json": {"0": 0.5, "1": 2.5}})
    assert [sample.captions for sample in read(path)] == [(code,) for code in codes]
    Example("", {name: content}).write(tmp_path)
    for place in (path, tmp_path):
        assert [sample.captions for sample in read(place)] == [("cat",), ("hot dog",)]
    assert read(tmp_path, ignore=name)[0].captions == codes[:1]


def test_a_list_without_codes_is_not_taken_to_count_from_0_unless_a_class_is_0(tmp_path):
    rows = [{"image": "a.png", "label": 1}, {"image": "b.png", "label": 2}]
    path = written(tmp_path, rows, "t.csv", **{"classes.txt": "cat\ndog\nfox\n"})
    assert "may count from 0 or from 1" in refusal(path)[0]
    (tmp_path / "classes.txt").write_text("1,cat\n2,dog\n3,fox\n")
    assert list(map(taught, read(path))) == [("cat",), ("dog",)]
    path = written(tmp_path, [rows[0], rows[1] | {"label": 0}], "t.csv", **{"classes.txt": "cat\ndog\nfox\n"})
    assert list(map(taught, read(path))) == [("dog",), ("cat",)]


def test_a_code_that_the_list_lacks_is_refused(tmp_path):
    path = written(tmp_path, seen({"label": 1}, {"label": 2}), "t.csv", **{"meta/classes.txt": "cat\ndog\n"})
    assert "line 3: the class 2 has no names in meta/classes.txt" in refusal(path)[0]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize(
    "label",
    [
        *({"caption": "A cat."}, {"label": "cat"}, {"question": "Who?", "answer": "Ann"}, {"transcript": "OPEN"}),
        *({"label": "cup", "xmin": 1, "ymin": 2, "xmax": 9, "ymax": 8}, {"prompt": "Who?", "response": "Ann"}),
    ],
    ids=lambda label: "-".join(label),
)
def test_nested_values_are_fields_and_change_no_key_or_fingerprint(tmp_path, label, name):
    if name == "t.parquet" and "transcript" in label:
        label = {"ground_truth": "OPEN"}
    paths = [
        written(tmp_path / str(number), seen({**label, "year": 2020, **more}), name)
        for number, more in enumerate(({}, {"meta": {"organ": "chest", "scan": {"side": 2}, "tags": ["a"]}}))
    ]
    plain, nested = (open_source(Source(str(path)))[2] for path in paths)
    assert nested[0].fields == {**plain[0].fields, "meta.organ": "chest", "meta.scan.side": 2}
    assert plain[0].fields["year"] == 2020 and plain[0].fields.get("answer") == label.get("answer")
    assert (plain.key(0), plain.summary.fingerprint) == (nested.key(0), nested.summary.fingerprint)


@pytest.mark.parametrize("name", KINDS)
def test_boxes_that_several_people_drew_around_one_object_are_refused(tmp_path, name):
    def drawn(person, category, box):
        return {
            "class_name": category,
            "rad_id": person,
            **dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)),
        }

    rows = seen(drawn("R1", "cup", CORNERS[0]), drawn("R1", "cup", CORNERS[1]), drawn("R2", "pen", CORNERS[1]))
    assert len(read(written(tmp_path / "shared", rows, name))[0].objects) == 3
    path = written(tmp_path, rows + seen(drawn("R2", "cup", (5, 2, 15, 14))), name)
    _, (one, everyone) = refusal(path)
    assert [item.box for item in read(path, only=one["where"])[0].objects] == CORNERS
    assert len(read(path, **everyone)[0].objects) == 4


def test_the_class_of_a_row_without_a_box_is_not_named_as_unused(tmp_path):
    path = written(tmp_path, [], **{"b.csv": "image,class,x1,y1,x2,y2\na.png,No finding,,,,\nb.png,cup,4,2,14,14\n"})
    assert not open_source(Source(str(path.with_name("b.csv"))))[2].summary.unused_fields


def test_a_class_beside_a_left_and_a_top_is_not_taken_for_the_whole_image(tmp_path):
    found = [{"class_id": 0, **dict(zip(("left", "top", "width", "height"), LEFT, strict=True))}]
    path = written(tmp_path, seen({"job": {"annotations": found}}))
    assert "`job.annotations.left` says where" in refusal(path, columns={"categories": "job.annotations.class_id"})[0]
    assert read(written(tmp_path, seen({"caption": "A hand.", "left": True})))[0].captions == ("A hand.",)


@pytest.mark.parametrize("answer", ["0.5<OR>1/2", "2<AND>3"])
def test_answers_that_a_tag_joins_are_refused(tmp_path, answer):
    assert "would be trained on as text" in refusal(written(tmp_path, seen({"question": "x?", "answer": answer})))[0]


def test_of_a_premise_and_a_hypothesis_the_second_is_asked(tmp_path):
    row = {"sentence1": "A man rides.", "sentence2": "A man sleeps.", "gold_label": "contradiction"}
    path = written(tmp_path, seen(row))
    (sample,) = read(path, **refusal(path)[1][0])
    assert (sample.question, sample.answers[0].text) == ("A man sleeps.", "contradiction")

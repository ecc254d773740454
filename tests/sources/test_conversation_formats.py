import base64
import gzip
import json

import pytest

from lit_mm.pipeline.datasets import open_dataset
from lit_mm.pipeline.entry import Entry
from tests.support import chat, dump, picture, refusal, write_json

ROWS = [("a b.jpg", 'Un café, "noir"'), ("a b.jpg", "two; three"), ("ü.jpg", "007")]
CSV = 'image,caption\na b.jpg,"Un café, ""noir"""\na b.jpg,two; three\nü.jpg,007\n'
RECORDS = [{"image": image, "caption": caption} for image, caption in ROWS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
SAVED = {
    "plain.csv": CSV.encode(),
    "bom.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16_unmarked.csv": CSV.encode("utf-16-le"),
    "utf32.csv": CSV.encode("utf-32"),
    "title.csv": ("Image captions, v2\n\n" + CSV.replace("image,caption", "File Name,CAPTION") + ",\n\n").encode(),
    "semicolon.csv": 'sep=;\nimage;caption\na b.jpg;Un café, "noir"\na b.jpg;"two; three"\nü.jpg;007'.encode(),
    "tabs.tsv": ("image\tcaption\n" + "\n".join(map("\t".join, ROWS))).encode(),
    "headless.tsv": "\n".join(map("\t".join, ROWS)).encode(),
    "flickr.token.txt": "\n".join(f"{image}#{n}\t{text}" for n, (image, text) in enumerate(ROWS)).encode(),
    "headless.csv": CSV.partition("\n")[2].encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.json": LINES.encode(),
    "list.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json": json.dumps({"data": RECORDS}).encode(),
    "windows.jsonl": LINES.replace('"a b.jpg', '"images\\\\A B.JPG')
    .replace("ü", "u\u0308")
    .replace("\n", "\r\n\r\n")
    .encode("utf-16"),
}


@pytest.fixture
def folder(tmp_path):
    for name in ("a b.jpg", "ü.jpg", "._a b.jpg"):
        picture(tmp_path / "images" / name)
    return tmp_path


@pytest.mark.parametrize("name", SAVED)
def test_captions_read_the_same_however_they_were_saved(folder, name):
    (folder / name).write_bytes(SAVED[name])
    found = [(sample["images"], sample["captions"]) for sample in dump(folder / name)]
    image = {"width": 40, "height": 30}
    assert found == [
        ([{"path": str(folder / "images/a b.jpg"), **image}], [ROWS[0][1], ROWS[1][1]]),
        ([{"path": str(folder / "images/ü.jpg"), **image}], ["007"]),
    ]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Un café – 5 €"), ("gbk", "桌子上的猫"), ("cp932", "猫がいる"), ("cp1251", "Кошка")],
)
def test_a_file_in_another_encoding_is_refused_until_that_is_named(folder, capsys, pack, encoding, text):
    (folder / "c.csv").write_bytes(pack(f"image,caption\na b.jpg,plain\na b.jpg,{text}\n".encode(encoding)))
    message = refusal(capsys, "dump", folder / "c.csv")
    assert "c.csv, line 3: it is not UTF-8 text" in message and "set `encoding`" in message and encoding in message
    assert dump(folder / "c.csv", "--encoding", encoding)[0]["captions"] == ["plain", text]


def test_a_marked_file_follows_its_mark_and_another_encoding_gives_another_index(folder):
    (folder / "images/a b.txt").write_bytes("Café".encode("utf-8-sig"))
    (folder / "images/ü.txt").write_bytes(b"Caf\xe9")
    for encoding, unmarked in (("cp1252", "Café"), ("cp1251", "Cafй")):
        entry = Entry(folder / "images", encoding=encoding)
        assert [sample.captions for sample in open_dataset("a", "train", entry).index] == [("Café",), (unmarked,)]


@pytest.mark.parametrize("start", ["", "plain " * 200_000], ids=["short", "long"])
def test_utf8_files_beside_those_of_the_entrys_encoding_stay_whole(folder, start):
    (folder / "images/a b.txt").write_bytes(f"{start}café crème".encode())
    (folder / "images/ü.txt").write_bytes("„Gruß“ café".encode("cp1252"))
    samples = dump(folder / "images", "--encoding", "cp1252")
    assert [sample["captions"] for sample in samples] == [[f"{start}café crème"], ["„Gruß“ café"]]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一只猫 a cat on a mat", "“Open” says the sign"])
def test_unmarked_utf16_is_read_whatever_its_first_character(folder, encoding, text):
    (folder / "images/a b.txt").write_bytes(text.encode(encoding))
    assert dump(folder / "images")[0]["captions"] == [text]


def test_unmarked_utf16_that_would_pass_for_utf8_is_refused(folder, capsys):
    (folder / "images/ü.txt").write_bytes("Кошка на столе".encode("utf-16-le"))
    assert "set `encoding`" in refusal(capsys, "dump", folder / "images")


def test_a_stray_zero_byte_is_no_sign_of_utf16(folder):
    (folder / "c.csv").write_text("image,caption\na b.jpg,one\0two\n")
    assert dump(folder / "c.csv")[0]["captions"] == ["one\0two"]


@pytest.mark.parametrize("encoding", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(folder, capsys, encoding):
    assert "encoding must name a text encoding" in refusal(capsys, "dump", folder, "--encoding", encoding)


def test_a_json_list_may_hold_what_python_and_pandas_write(folder):
    (folder / "c.json").write_text(f'[{{"id": {2**64}, "image": "a b.jpg", "caption": "a\tb", "score": NaN}},]')
    [sample] = dump(folder / "c.json", "--ignore", "score")
    assert (sample["key"], sample["captions"]) == (str(2**64), ["a\tb"])


def test_an_open_quotation_mark_in_a_tsv_swallows_no_row(folder):
    (folder / "c.tsv").write_text('image\tcaption\na b.jpg\t"Stop says the sign\nü.jpg\tplain\n')
    assert [sample["captions"] for sample in dump(folder / "c.tsv")] == [['"Stop says the sign'], ["plain"]]


def test_images_pair_with_text_files(folder):
    (folder / "images/a b.txt").write_text("first\nsecond\n")
    with pytest.warns(UserWarning, match=r"without a caption file are left out \(1\)"):
        assert [(sample["key"], sample["captions"]) for sample in dump(folder / "images")] == [
            ("a b", ["first\nsecond"])
        ]


def test_columns_name_the_fields(folder):
    write_json(folder / "c.jsonl", [{"pic": "ü.jpg", "alt": "x", "caption": "wrong"}])
    assert dump(folder / "c.jsonl", "--columns", "image=pic", "caption=alt")[0]["captions"] == ["x"]


def test_the_three_chat_layouts_read_alike(folder):
    url = "data:image/jpeg;base64," + base64.b64encode((folder / "images/ü.jpg").read_bytes()).decode()
    typed = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Q"}]
    records = [
        chat("<image>Q", "A", image="ü.jpg", id=1),
        {
            "id": 2.0,
            "messages": [{"role": "USER", "content": "<image>Q"}, {"role": "Assistant", "content": "A"}],
            "images": ["ü.jpg"],
        },
        {
            "id": "3",
            "messages": [
                {"role": "user", "content": typed},
                {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
            ],
        },
    ]
    found = dump(write_json(folder / "c.json", records))
    assert [sample["key"] for sample in found] == ["1", "2", "3"]
    for sample in found:
        assert sample["turns"] == [{"role": "user", "text": "<image>Q"}, {"role": "assistant", "text": "A"}]
        assert [image["width"] for image in sample["images"]] == [40]


def test_a_key_made_from_the_content_outlasts_a_new_column(folder):
    first = dump(write_json(folder / "a.json", [{"image": "ü.jpg", "caption": "café"}]))
    assert first == dump(write_json(folder / "b.json", [{"note": 1, "caption": "café", "image": "ü.jpg"}]))


def test_keys_are_unique_and_do_not_depend_on_order(folder):
    records = [chat("Q", "A", id=7), chat("Q", "B", id=7), chat("Q", "C"), chat("Q", "D", id=8)]
    keys = [sample["key"] for sample in dump(write_json(folder / "c.json", records))]
    assert len(set(keys)) == 4 and keys[3] == "8"
    assert [sample["key"] for sample in dump(write_json(folder / "d.json", records[::-1]))] == keys[::-1]


@pytest.mark.parametrize(
    "named", ["v2_OpenEnded_mscoco_val2014_questions.json", "v2_mscoco_val2014_annotations.json", ""]
)
def test_the_official_vqa_pair_is_joined(tmp_path, named):
    image = picture(tmp_path / "val2014/COCO_val2014_000000000042.jpg")
    questions = {"info": {}, "questions": [{"image_id": 42, "question": "Q?", "question_id": 420}]}
    votes = [{"answer": answer, "answer_id": n} for n, answer in enumerate("aaaaaaabbb")]
    answers = {
        "annotations": [
            {
                "question_type": "what",
                "multiple_choice_answer": "a",
                "answers": votes,
                "image_id": 42,
                "question_id": 420,
            }
        ]
    }
    write_json(tmp_path / "v2_OpenEnded_mscoco_val2014_questions.json", questions)
    write_json(tmp_path / "v2_mscoco_val2014_annotations.json", answers)
    (sample,) = dump(tmp_path / named)
    assert (sample["key"], sample["question"], sample["images"][0]["path"]) == ("420", "Q?", str(image))
    assert sample["answers"] == [{"text": "a", "weight": 0.7}, {"text": "b", "weight": 0.3}]


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        ({"data": [{"question_id": 5, "image_id": "ü", "question": "Q", "answers": ["x", "y"]}]}, [0.5, 0.5]),
        ({"data": [{"questionId": 5, "image": "images/ü.jpg", "question": "Q", "answers": ["x", "y"]}]}, [0.5, 0.5]),
        (
            [{"id": 5, "image": "ü.jpg", "question": "Q", "answers": ["x", "y"], "answer_weights": ["0.9", 0.3]}],
            [0.9, 0.3],
        ),
        (
            [
                {
                    "id": 5,
                    "image": "ü.jpg",
                    "question": "Q",
                    "answers": [{"text": "x", "weight": 2}, {"text": "y", "weight": 1}],
                }
            ],
            [2, 1],
        ),
    ],
    ids=["textvqa", "docvqa", "weights beside", "weights inside"],
)
def test_other_vqa_layouts(folder, content, weights):
    (sample,) = dump(write_json(folder / "q.json", content))
    assert (sample["key"], sample["images"][0]["width"]) == ("5", 40)
    assert sample["answers"] == [{"text": text, "weight": weight} for text, weight in zip("xy", weights, strict=True)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.jsonl", LINES + '\n{"image": oops}\n', "c.jsonl, line 4: not valid JSON"),
        ("c.json", json.dumps(RECORDS)[:-9], "is it complete?"),
        ("c.jsonl", LINES + '\n{"caption": "x"}', "c.jsonl, line 4: no 'image' field among caption"),
        ("c.csv", "image,caption\nü.jpg,one, two\n", "c.csv, line 2: 3 cells under 2 columns"),
        ("c.csv", 'image,caption\nü.jpg,"one\nü.jpg,two\n', "c.csv, line 2: a quotation mark is never closed"),
        (
            "c.json",
            json.dumps([{"conversations": [{"from": "narrator", "value": "x"}]}]),
            "record 1: turn 1 has the role 'narrator'",
        ),
        ("c.json", '[{"foo": 1}]', "The first record of c.json has: foo=1."),
    ],
)
def test_a_broken_file_is_refused_with_its_place_and_cause(folder, capsys, name, content, expected):
    (folder / name).write_text(content)
    assert expected in refusal(capsys, "dump", folder / name)


def test_real_coco_captions_are_grouped_by_image(data):
    expected = {}
    for item in json.loads((data / "coco/annotations/captions_train2017.json").read_text())["annotations"]:
        expected.setdefault(str(item["image_id"]), []).append(item["caption"])
    found = dump(data / "coco", "--format", "coco_captions", "--split", "train")
    assert {sample["key"]: sample["captions"] for sample in found} == expected
    assert all("/train2017/" in sample["images"][0]["path"] for sample in found)


@pytest.mark.slow
def test_real_vqa_rad_is_read_whole_with_its_numeric_answers(data):
    records = json.loads((data / "vqa-rad/trainset.json").read_text())
    assert len(dump(data / "vqa-rad")) == 3064 + 451
    found = dump(data / "vqa-rad", "--split", "train")
    assert [(s["key"], s["answers"][0]["text"]) for s in found] == [
        (str(r["qid"]), str(r["answer"]).strip()) for r in records
    ]

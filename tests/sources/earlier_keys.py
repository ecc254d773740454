"""Datasets whose keys are pinned in earlier_keys.json, as commit a67a8b7 made them.

Beside the examples of each format, they are those that release 0.1.0 read otherwise. Each of these has several
records for one image, so that an image's name alone finds none of them.
"""

import io
import json
from zlib import crc32

import pyarrow as pa
import pyarrow.parquet as pq

from tests.sources.examples import IMAGE, Example, all_examples
from tests.sources.examples.chats import ASK, BASE64, NO, YES, png, said, turn
from tests.sources.examples.tool_exports import COCO, MASKED

COLOURS = ["red", "green", "blue"]
TEXTS = [json.dumps([{"transcription": text, "points": [[1, 2], [9, 3], [9, 8], [1, 7]]}]) for text in "xy"]
PARSES = [{"question": question, "answer": answer} for question, answer in ("Qx", "Qy", "Rz")]
TURNED_COCO = {**COCO, "annotations": [{**MASKED, "bbox": [10, 10, 20, 6], "attributes": {"rotation": 90.0}}]}
TURNED_VOC = (
    "<annotation><object><name>cat</name><bndbox><xmin>11</xmin><ymin>11</ymin><xmax>30</xmax><ymax>16</ymax></bndbox>"
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object></annotation>"
)
EMBEDDED = {"bytes": png(), "path": None}


def choices(answers, **more):
    return [{"question": "Which?", "options": COLOURS, "answer": answer, **more} for answer in answers]


def answered(question, **more):
    return [{"messages": [turn("user", question), answer], **more} for answer in (YES, NO, YES)]


def donut(wrappers, written=json.dumps):
    return [{"image": "a.png", "ground_truth": written(wrapper)} for wrapper in wrappers]


def class_numbers():
    rows = [{"image": EMBEDDED, "labels": [number], "boxes": [[0.1, 0.1, 0.7, 0.3]]} for number in (1, 0)]
    features = {"labels": {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), saved := io.BytesIO())
    return saved.getvalue()


RECORDS = {
    "letters": choices("ABA", image="a.png"),
    "option texts": choices(["red", "blue", "red"], image="a.png"),
    "option numbers": choices([0, 2, 0], image="a.png"),
    "choices that share an id": choices([0, 2, 0], image="a.png", id=7),
    "choices without an image": choices([0, 2, 0]),
    "choices with numbered images": choices([0, 2, 0], image_1="a.png", image_2="b.png"),
    "an answer under another name": [
        {"image": "a.png", "question": "Which?", "options": COLOURS, "label": label} for label in "AB"
    ],
    "tags in a question": [{"image": "a.png", "question": "Is <image 1> red?", "answer": text} for text in "xyx"],
    "tags in a chat": answered("Is <image 2> like <image 1>?", images=["a.png", "b.png"]),
    "chats that share an id": answered("Is <image 1> red?", image="a.png", id=7),
    "inline images": answered("Picture 1: <img>a.png</img>\nRed?"),
    "parts with a value": answered([{"type": "image", "path": "a.png"}, {"type": "text", "value": "Red?"}]),
    "encoded parts": answered([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}], id=7),
    "a turn's own images": [{"messages": [turn("user", "Red?", images=[name]), YES]} for name in ("a.png", "b.png")],
    "chats that have become alike": [*answered("<img>a.png</img>Red?"), *answered("<image>Red?", image="a.png")],
    "chats that were alike": [{"messages": [turn("user", "Red?", images=names), YES]} for names in (["a.png"], [])],
    "chosen answers": [
        {"conversations": [ASK], "chosen": said("gpt", text), "rejected": said("gpt", "No."), "image": "a.png"}
        for text in "xy"
    ],
    "grounded chats": [
        {
            "messages": [turn("user", "<image>Find the <ref-object>."), turn("assistant", "<bbox>")],
            "images": ["a.png"],
            "objects": {"ref": [name], "bbox": [[1, 2, 9, 9]]},
        }
        for name in ("cup", "pot")
    ],
    "Shikra with numbered images": [
        {
            "image": "a.png",
            "target": {"boxes": [[1, 2, 20, 20]]},
            "conversations": [
                said("human", f"<image1> {text}?"),
                said("gpt", "<ph_st>a<ph_ed>") | {"boxes_seq": [[0]]},
            ],
        }
        for text in "xy"
    ],
    "Donut as text": donut([{"gt_parses": PARSES}, {"gt_parses": PARSES[1:]}]),
    "Donut as an object": donut([{"gt_parses": PARSES}, {"gt_parses": [{"total": 3}]}], dict),
    "one Donut question": donut([{"gt_parse": parse} for parse in PARSES]),
    "layout": [
        {"image": "a.png", "label": "cat", "boxes": [1, 2, 9, 8], "id": 4},
        {"image": "b.png", "label": ["dog"], "boxes": [[0.1, 0.1, 0.7, 0.3]], "caption": "one"},
        {"image": "a.png", "label": "dog", "boxes": [3, 2, 39, 8]},
    ],
}
FILES = {
    **{name: {"t.jsonl": records} for name, records in RECORDS.items()},
    "PaddleOCR": {"Label.txt": "".join(f"a.png\t{texts}\n" for texts in TEXTS)},
    "Donut as a file": {"a.json": {"gt_parses": PARSES}, "b.json": {"gt_parse": PARSES[0]}},
    "embedded choices": {"t.parquet": choices([0, 2, 0], image=EMBEDDED)},
    "class numbers": {"t.parquet": class_numbers()},
    "a caption with objects": {
        "t.parquet": [
            {"image": EMBEDDED, "caption": text, "objects": [{"bbox": [20, 2, 10, 8], "label": "cat"}]} for text in "xy"
        ]
    },
    "turned COCO boxes that share an id": {"one.json": TURNED_COCO, "two.json": COCO},
    "turned VOC boxes that share a name": {
        **{f"{day}/a.xml": TURNED_VOC.replace("90", day) for day in ("45", "90")},
        **dict.fromkeys(["45/a.jpg", "90/a.jpg"], IMAGE),
    },
}
DATASETS = {
    **{
        f"{example} {crc32(json.dumps(example.files, default=bool).encode()):08x}": example
        for example in all_examples()
    },
    **{name: Example("", {"a.png": IMAGE, "b.png": IMAGE, **files}) for name, files in FILES.items()},
    "folders that end alike": Example(
        "", dict.fromkeys(["Greek/sign1/a.png", "Greek/sign1/a.jpg", "Latin/sign1/a.png"], IMAGE)
    ),
}

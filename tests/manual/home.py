"""The working folder of the manual's reader: small datasets under the names that the pages use, and small models."""

import csv
import json
import shutil

import av
import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import ROOT, SMOLVLM, chat, from_hub, picture, write_json
from tests.training.detectors import save_detector

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DINO = "facebook/dinov2-small"
_NARROW = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
_NARROW_TEXT = {**_NARROW, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}


def write_home(folder, demo):
    data = folder / "data"
    _write_shapes(data, demo)
    shutil.copytree(demo / "signs/val", data / "sroie")
    first = data / "sroie/img/sign_val_0000.png"  # The pages name SROIE's first receipt.
    Image.open(first).save(first.with_name("000.jpg"))
    first.unlink()
    for file in data.glob(f"sroie/*/{first.stem}.*"):
        file.rename(file.with_stem("000"))
    _write_bccd(data / "bccd")
    for part in ("Annotations", "JPEGImages"):
        shutil.copytree(data / "bccd" / part, data / "labelled" / part, ignore=shutil.ignore_patterns("*_000[1-9]?.*"))
    (data / "invoices").mkdir()
    Image.open(next((data / "sroie/img").iterdir())).save(data / "invoices/first.pdf")
    _write_clips(data)
    write_json(data / "tools.json", [_chat_with_a_tool(number) for number in range(8)])
    pairs = [
        {"images": [image.name], "prompt": "<image>What is this?", "chosen": "Some shapes.", "rejected": "A cat."}
        for image in sorted((data / "images").iterdir())[:20]
    ]
    write_json(data / "pairs.jsonl", pairs)
    (folder / "examples").symlink_to(ROOT / "examples")


def _write_shapes(data, demo):
    for folder in ("images", "photos", "cells/images"):
        (data / folder).mkdir(parents=True)
    images = sorted((demo / "images").glob("val_*"))
    for image in images:
        for folder in ("images", "cells/images"):
            shutil.copy(image, data / folder)
    shutil.copy(images[-1], data / "photos/a.jpg")
    for name, source in (
        ("chats", "chat"),
        ("questions", "vqa"),
        ("cells/instances_train", "instances"),
    ):
        shutil.copy(demo / f"{source}_val.json", data / f"{name}.json")
    test = json.loads((demo / "instances_test.json").read_text())
    for split, listed in {"test": test["images"][:8], "val": test["images"][8:48]}.items():
        for image in listed:
            shutil.copy(demo / "images" / image["file_name"], data / "cells/images")
        ids = {image["id"] for image in listed}
        annotations = [item for item in test["annotations"] if item["image_id"] in ids]
        write_json(data / f"cells/instances_{split}.json", {**test, "images": listed, "annotations": annotations})
    with open(data / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *((image.name, "Shapes.") for image in images)])


def _write_bccd(folder):
    """Laid out as BCCD is. Every image has one cell of each kind."""
    names = [f"BloodImage_{number:05d}" for number in range(40)]
    cells = "".join(
        f"<object><name>{kind}</name><bndbox><xmin>{x}</xmin><ymin>9</ymin><xmax>{x + 25}</xmax><ymax>40</ymax>"
        "</bndbox></object>"
        for kind, x in (("RBC", 2), ("WBC", 32), ("Platelets", 62))
    )
    for part in ("Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    for number, name in enumerate(names):
        picture(folder / f"JPEGImages/{name}.jpg", (96, 72), number)
        size = "<size><width>96</width><height>72</height></size>"
        text = f"<annotation><filename>{name}.jpg</filename>{size}{cells}</annotation>"
        (folder / f"Annotations/{name}.xml").write_text(text)
    for split, listed in {"train": names[:32], "val": names[32:36], "trainval": names[:36], "test": names[36:]}.items():
        (folder / f"ImageSets/Main/{split}.txt").write_text("\n".join(listed))


def _write_clips(data):
    (data / "videos").mkdir()
    for number in range(6):
        with av.open(data / f"videos/{number}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", 4, width=48, height=48)
            for frame in range(12):
                pixels = np.full((48, 48, 3), (20 * frame, 40 * number, 0), np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_image(Image.fromarray(pixels))))
            container.mux(stream.encode())
    clips = [chat("<video>What happens?", "It gets redder.", video=f"videos/{number}.mp4") for number in range(6)]
    write_json(data / "clips.json", clips)


def _chat_with_a_tool(number):
    call = {"type": "function", "function": {"name": "count", "arguments": {"kind": "circle"}}}
    parameters = {"type": "object", "properties": {"kind": {"type": "string"}}}
    return {
        "tools": [{"name": "count", "description": "Count the shapes of a kind.", "parameters": parameters}],
        "images": [f"val_{number:04d}.jpg"],
        "messages": [
            {"role": "user", "content": "<image>How many circles are there?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(number)},
            {"role": "assistant", "content": f"There are {number}."},
        ],
    }


def write_stand_ins(folder):
    """Narrow models with random weights and the real tokenizers, in folders that have the Hub models' names.

    transformers takes a folder of that name before it asks the Hub, so a page's commands and code run as written.
    """
    torch.manual_seed(0)
    for name in (SMOLVLM, SMOLVLM2):
        processor, config = from_hub("AutoProcessor", name), from_hub("AutoConfig", name)
        processor.image_processor.size = {"longest_edge": 512}  # One tile, in place of up to 17.
        processor.save_pretrained(folder / name)
        config.text_config.update(_NARROW_TEXT)
        config.vision_config.update({**_NARROW, "intermediate_size": 32, "num_hidden_layers": 1})
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder / name)
    from_hub("AutoTokenizer", SMOLLM).save_pretrained(folder / SMOLLM)
    language = from_hub("AutoConfig", SMOLLM, **_NARROW_TEXT)
    transformers.AutoModelForCausalLM.from_config(language).save_pretrained(folder / SMOLLM)
    from_hub("AutoImageProcessor", DINO).save_pretrained(folder / DINO)
    save_detector("detr", folder / "facebook/detr-resnet-50")
    transformers.Dinov2Model(transformers.Dinov2Config(**_NARROW)).save_pretrained(folder / DINO)

"""Predicted boxes as labels for COCO, YOLO and Label Studio, from the image of which the model is least sure."""

import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple, TextIO
from urllib.parse import quote

import yaml

from lit_mm.errors import ConfigError
from lit_mm.metrics.boxes import coco_shape
from lit_mm.samples import ImageRef, corners


class Label(NamedTuple):
    number: int
    """Of its class."""
    box: tuple[float, float, float, float]
    quad: Sequence[float] | None
    confidence: float


class Labelled(NamedTuple):
    path: str
    name: str
    size: tuple[int, int]
    """Of the upright image."""
    confidence: float
    labels: Sequence[Label]


def check_is_a_file(image: ImageRef) -> None:
    if image.span or image.page or image.frame or not os.path.isfile(image.path):
        raise ConfigError(f"labels are for images that are local files of their own, and {image} is none.")


class Ranked:
    """The images, with the least sure first. They wait in a temporary database, so that memory does not grow."""

    def __init__(self, database: sqlite3.Connection, images: Iterable[Labelled]) -> None:
        self._database = database
        database.execute("CREATE TABLE images (confidence, content)")
        database.executemany("INSERT INTO images VALUES (?, ?)", ((one.confidence, json.dumps(one)) for one in images))

    def __iter__(self) -> Iterator[Labelled]:
        for (content,) in self._database.execute("SELECT content FROM images ORDER BY confidence, rowid"):
            image = Labelled(*json.loads(content))
            yield image._replace(labels=[Label(*label) for label in image.labels])


@contextmanager
def ranked(images: Iterable[Labelled]) -> Iterator[Ranked]:
    with closing(sqlite3.connect("")) as database:
        yield Ranked(database, images)


def _write_list(file: TextIO, items: Iterable[object]) -> None:
    file.write("[")
    file.writelines(f"{',' * bool(at)}\n{json.dumps(item)}" for at, item in enumerate(items))
    file.write("\n]")


def write_coco(draft: Path, out: Path, images: Ranked, classes: Sequence[str]) -> None:
    """An id of 0 is no label to some tools, so a category's id is its class number and 1."""

    def described(number: int, image: Labelled) -> dict[str, object]:
        name, (width, height) = Path(os.path.relpath(image.path, out.parent)).as_posix(), image.size
        unsure = round(1 - image.confidence, 6)
        return {"id": number, "file_name": name, "width": width, "height": height, "unsure": unsure}

    def annotations() -> Iterator[dict[str, object]]:
        labels = ((number, label) for number, image in enumerate(images, 1) for label in image.labels)
        for at, (number, label) in enumerate(labels, 1):
            shape = coco_shape(label.box) | {"segmentation": [label.quad] if label.quad else []}
            yield {"id": at, "image_id": number, "category_id": label.number + 1, **shape}

    with open(draft, "w", encoding="utf-8") as file:
        file.write('{"info": {"description": "Model-labelled by lit-mm predict"}, "licenses": [], "images": ')
        _write_list(file, (described(*pair) for pair in enumerate(images, 1)))
        file.write(', "categories": ')
        _write_list(file, ({"id": number, "name": name} for number, name in enumerate(classes, 1)))
        file.write(', "annotations": ')
        _write_list(file, annotations())
        file.write("}\n")


def write_yolo(draft: Path, out: Path, images: Ranked, classes: Sequence[str]) -> None:
    """A folder with copies of the images. Its list, train.txt, has their order."""
    for folder in ("images", "labels"):
        (draft / folder).mkdir(parents=True)
    oriented = any(label.quad for image in images for label in image.labels)
    with open(draft / "train.txt", "w", encoding="utf-8") as listing:
        for image in images:
            stem = re.sub(r"[/\\\n\r\ud800-\udfff]", "_", os.path.splitext(image.name)[0]).lstrip("._") or "image"
            stems = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
            stem = next(stem for stem in stems if not (draft / "labels" / f"{stem}.txt").exists())
            rows = (_yolo_row(label, image.size, oriented) for label in image.labels)
            (draft / "labels" / f"{stem}.txt").write_text("".join(rows), encoding="utf-8")
            copy = f"images/{stem}{Path(image.path).suffix}"
            shutil.copyfile(image.path, draft / copy)
            listing.write(f"./{copy}\n")
    settings = {"train": "train.txt", "val": "train.txt", "names": dict(enumerate(classes))}
    (draft / "data.yaml").write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _yolo_row(label: Label, size: tuple[int, int], oriented: bool) -> str:
    x0, y0, x1, y1 = label.box
    values = (label.quad or corners(label.box)) if oriented else ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
    return " ".join([str(label.number), *(f"{value / size[at % 2]:.7f}" for at, value in enumerate(values))]) + "\n"


def write_label_studio(draft: Path, out: Path, images: Ranked, classes: Sequence[str]) -> None:
    """Tasks with predictions, for a form whose image is named `image` and whose labels `label`, as in its templates."""
    root = os.environ.get("LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT", os.path.abspath(os.sep))

    def result(number: int, label: Label, size: tuple[int, int]) -> dict[str, object]:
        percent = [100 * value / size[at % 2] for at, value in enumerate(label.quad or label.box)]
        if label.quad:
            kind, value = "polygonlabels", dict[str, object](points=[percent[at : at + 2] for at in range(0, 8, 2)])
        else:
            x0, y0, x1, y1 = percent
            kind, value = "rectanglelabels", {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0}
        return {
            **{"id": f"box{number}", "type": kind, "from_name": "label", "to_name": "image"},
            **{"original_width": size[0], "original_height": size[1], "score": label.confidence},
            "value": {**value, kind: [classes[label.number]]},
        }

    def task(image: Labelled) -> dict[str, object]:
        place = quote(os.fsencode(Path(os.path.relpath(image.path, root)).as_posix()))
        results = [result(number, label, image.size) for number, label in enumerate(image.labels, 1)]
        prediction = {"model_version": "lit_mm", "score": image.confidence, "result": results}
        return {"data": {"image": f"/data/local-files/?d={place}"}, "predictions": [prediction]}

    with open(draft, "w", encoding="utf-8") as file:
        _write_list(file, map(task, images))

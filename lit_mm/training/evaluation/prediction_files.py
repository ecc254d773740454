"""The files in a run's `predictions/`: a line of JSON for each sample, and COCO's results for boxes."""

import json
import math
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from lit_mm.errors import StorageError, warn
from lit_mm.metrics.boxes import coco_shape, detections, true_objects
from lit_mm.pipeline.datasets import Dataset, source_of
from lit_mm.results import Prediction, Target
from lit_mm.runtime.cache import replacing, write_text
from lit_mm.samples import Object, corners, hull
from lit_mm.sources.formats.coco import Coco
from lit_mm.sources.headers import read_header
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_id, as_list
from lit_mm.sources.parsing.tables import plain_name
from lit_mm.sources.textfiles import decoding_as
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.vision.geometry import Matrix, transform


def _path(run_folder: Path, stage: str, name: str) -> Path:
    """A val entry often has the name of a test entry."""
    return run_folder / "predictions" / ("val" if stage == "val" else "") / f"{name}.jsonl"


def write_predictions(run_folder: Path, stage: str, name: str, outcomes: Iterable[Outcome], step: int | None) -> None:
    of_weights = {} if step is None else {"step": step}
    with replacing(_path(run_folder, stage, name)) as draft:
        write_lines(draft, (line_of(outcome) | of_weights for outcome in outcomes))


def write_lines(path: Path, lines: Iterable[Mapping[str, object]]) -> None:
    # A file name that is not UTF-8 holds lone surrogates. Their escapes are JSON's own.
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def keep_as_best(run_folder: Path, names: Iterable[str]) -> None:
    """Copy the latest validation's files to where later ones leave them alone."""
    for name in names:
        latest = _path(run_folder, "val", name)
        with only_warning(), replacing(latest.parent.with_name("val_best") / latest.name) as draft:
            shutil.copyfile(latest, draft)


@contextmanager
def only_warning() -> Iterator[None]:
    """Predictions that cannot be written are no reason to end a training."""
    try:
        yield
    except StorageError as error:
        warn(f"{error} Training goes on without these predictions.")


def plain_number(value: float) -> float | None:
    """To six digits, which is what float32 holds. JSON has no NaN."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def line_of(outcome: Outcome) -> dict[str, Any]:
    target, prediction = outcome.target, outcome.prediction
    if outcome.error is not None:
        return {"key": target.key, "prediction": None, "error": outcome.error}
    line: dict[str, object] = {
        "key": target.key,
        "image": target.image,
        "prompt": target.prompt,
        "prediction": prediction and prediction.text,
    }
    if prediction:
        line |= _places(prediction)
    if prediction and prediction.confidence is not None:
        line["confidence"] = plain_number(prediction.confidence)
    if prediction and prediction.extracted:
        line["extracted"] = {
            name: {"value": value, "confidence": plain_number(confidence)}
            for name, value, confidence in prediction.extracted
        }
    if target.answers:
        line["answers"] = [answer.text for answer in target.answers]
    if target.rejected:
        line["rejected"] = target.rejected
    if target.fields:
        line["fields"] = json.loads(json.dumps(dict(target.fields)), parse_constant=lambda _: None)  # JSON has no NaN.
    if outcome.tokens:
        line["loss"] = plain_number(outcome.loss / outcome.tokens)
    if outcome.scores:
        line["scores"] = {name: plain_number(value) for name, value in outcome.scores.items()}
    return line | _for_comparing(outcome) if outcome.tokens else line


def _for_comparing(outcome: Outcome) -> dict[str, object]:
    """What it takes to score and show any choice of an entry's lines without its dataset."""
    target = outcome.target
    true_boxes = [
        {"category": item.category, "box": _rounded(item.box)}
        | _given(quad=target.oriented and _rounded(item.shape), crowd=item.crowd, difficult=item.difficult)
        for item in true_objects(outcome.prediction or Prediction(""), target)
        if item.box
    ]
    images = [
        _given(path=one.path, name=one.span and one.name, span=one.span, frame=one.frame)
        | _given(page=one.page, levels=one.levels)
        for one in target.images
    ]
    return _given(
        scoring={"loss": {"weight": outcome.tokens}, **outcome.scoring},
        groups=target.groups,
        true_boxes=true_boxes,
        category=target.categories[0] if len(target.categories) == 1 else None,
        images=images != [{"path": target.image}] and images,
    )


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value}


def _places(prediction: Prediction) -> dict[str, object]:
    boxes: list[dict[str, object]] = [
        {"category": item.category, "box": _rounded(item.box), **({"quad": _rounded(item.quad)} if item.quad else {})}
        for item in prediction.objects
    ]
    for box, confidence in zip(boxes, prediction.confidences, strict=False):
        box["confidence"] = confidence
    places = {"boxes": boxes, "points": list(map(_rounded, prediction.points))}
    return {name: value for name, value in places.items() if value}


def _rounded(values: Sequence[float] | None) -> list[float]:
    return [round(value, 2) for value in values or ()]


Ids = dict[str, int | str]


def _own_ids(dataset: Dataset) -> tuple[Ids, Ids]:
    """Of images by key, and of categories by folded name, as a COCO file writes them. The index keeps neither type."""
    images: Ids = {}
    categories: Ids = {}
    with decoding_as(dataset.config.encoding):
        files = Coco().files(source_of(dataset.config)) if dataset.format == "coco" else ()
        documents = [Record(read_document(file)) for file in files]
    for document in documents:
        for image in map(Record, as_list(document.whole("images"))):
            images[f"{dataset.name}/{as_id(image.need('id'))}"] = image.need("id")
        for category in map(Record, as_list(document.whole("categories"))):
            categories[plain_name(str(category.need("name"))).casefold()] = category.need("id")
    return images, categories


def _ids(dataset: Dataset, what: str, names: Collection[str], own: Mapping[str, int | str]) -> Ids:
    """The dataset's own, and unused numbers for the names that have none."""
    kept = {name: own[name] for name in names if name in own}
    if len(set(kept.values())) < len(kept):
        warn(f"{dataset.label}: its files give several {what} one id, so COCO's results number them from 1.")
        kept, own = {}, {}
    unused = count(1 + max((number for number in own.values() if isinstance(number, int)), default=0))
    return {name: kept[name] if name in kept else next(unused) for name in names}


def _category_names(dataset: Dataset, answered: Sequence[tuple[Prediction, Target]]) -> dict[str, str]:
    """By folded name. A prediction has those that it asks for. The model's labels serve where nothing names any."""
    named = {name for _, target in answered for name in target.categories}
    if dataset.stage != "predict":
        named |= {*dataset.categories, *(item.category for _, target in answered for item in target.objects)}
    elif not named:
        named = {*dataset.categories, *(item.category for prediction, _ in answered for item in prediction.objects)}
    if not any(named):
        named = {item.category for prediction, _ in answered for item in prediction.objects}
    return {name.casefold(): name for name in sorted(named) if name}


def _annotated_frame(dataset: Dataset, number: int) -> Matrix:
    """From the upright image to the one that the dataset describes, which may be that before its EXIF rotation."""
    for stated in dataset.index[int(dataset.rows[number])].images[:1]:
        if stated.width and (header := read_header(stated)).upright != header.stored == stated.size:
            return np.asarray(np.linalg.inv(np.reshape([*header.to_upright(), 0, 0, 1], (3, 3))).round())
    return np.eye(3)


def _in_annotated_frame(dataset: Dataset, outcome: Outcome, prediction: Prediction) -> tuple[Prediction, Target]:
    frame, target = _annotated_frame(dataset, outcome.order), outcome.target

    def moved(objects: Sequence[Object]) -> tuple[Object, ...]:
        return tuple(replace(item, box=item.box and hull(transform(frame, corners(item.box)))) for item in objects)

    return replace(prediction, objects=moved(prediction.objects)), replace(target, objects=moved(target.objects))


def _image_names(dataset: Dataset, outcomes: Sequence[Outcome]) -> dict[str, str]:
    """By question. Those of one sample share an image, unless two ask about the same categories."""
    samples = {
        item.target.key: f"{dataset.name}/{dataset.index.key(int(dataset.rows[item.order]))}" for item in outcomes
    }
    distinct = {(samples[item.target.key], item.target.categories) for item in outcomes}
    return samples if len(distinct) == len(outcomes) else {key: key for key in samples}


def _annotations(prediction: Prediction, target: Target, categories: Ids) -> list[dict[str, object]]:
    """A region that nobody annotated is a crowd of every category."""
    return [
        {"category_id": categories[name], **coco_shape(item.box, item.crowd, item.difficult)}
        for item in true_objects(prediction, target)
        for name in (categories if item.is_blind_spot else [item.category.casefold()])
        if item.box and name in categories
    ]


def _results(prediction: Prediction, target: Target, categories: Ids) -> list[dict[str, object]]:
    """A box whose label is no category has no place in COCO's form, and none in `map`."""
    return [
        {"category_id": categories[name], "bbox": coco_shape(box)["bbox"], "score": score}
        for name, box, score in detections(prediction, target)
        if box and name in categories
    ]


def write_coco_results(folder: Path, dataset: Dataset, outcomes: Sequence[Outcome]) -> None:
    answered = [_in_annotated_frame(dataset, item, item.prediction) for item in outcomes if item.prediction]
    answered.sort(key=lambda pair: (len(pair[1].key), pair[1].key))  # As `map` does, since the order settles ties.
    names, (own_images, own_categories) = _category_names(dataset, answered), _own_ids(dataset)
    image_of = _image_names(dataset, outcomes)
    files = {image_of[target.key]: target.image for _, target in answered}
    images = _ids(dataset, "images", files, own_images)
    categories = _ids(dataset, "categories", names, own_categories)
    results, annotations = [], []
    for prediction, target in answered:
        image = {"image_id": images[image_of[target.key]]}
        results += [image | item for item in _results(prediction, target, categories)]
        annotations += [image | item for item in _annotations(prediction, target, categories)]
    if dropped := sum(len(prediction.objects) for prediction, _ in answered) - len(results):
        warn(f"{dataset.label}: {dropped} boxes have a label that is no category, and are not in COCO's results.")
    truth = {
        "info": {},
        "images": [{"id": images[key], "file_name": file, "key": key} for key, file in files.items()],
        "categories": [{"id": categories[folded], "name": name} for folded, name in names.items()],
        "annotations": [{"id": number, **item} for number, item in enumerate(annotations, 1)],
    }
    write_text(folder / f"{dataset.name}.coco.json", json.dumps(results) + "\n")
    write_text(folder / f"{dataset.name}.coco_truth.json", json.dumps(truth, ensure_ascii=False) + "\n")

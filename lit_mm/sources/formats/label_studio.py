"""Label Studio's JSON and JSON-MIN exports of image projects.

A task is one image with its annotations. A control is one input of the labelling form, and has the name that the
project gave it. JSON lists each control's results; JSON-MIN has a row per annotation, with a field per control.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from lit_mm.errors import DataError
from lit_mm.samples import Answer, ImageRef, Object, Sample, Size, Word
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats import shapes
from lit_mm.sources.formats.annotation_files import as_label, one_per_image, some_fit
from lit_mm.sources.formats.words import from_text
from lit_mm.sources.headers import upright_size
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import Record, as_flag, as_id, as_list, as_number, as_numbers, as_text
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import head

_PLACE = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points")
_KINDS = ("rectangle", "polygon", "ellipse", "keypoint", "brush", "bitmask", "vector")
_SERVED = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=/?|(?=upload/))(.+)")
_TRANSCRIPTION = re.compile(r"transcri|ocr", re.IGNORECASE)
_USUAL_CONTROL = re.compile(r"captions?|description|answers?|choices?|labels?|class|category", re.IGNORECASE)
_UNANNOTATED = "tasks without a finished annotation are left out"
_PASSED_OVER = "where a task has several annotations, all but its ground truth or else its latest are left out"


@dataclass
class _Region:
    """One drawn shape. Each control that says something of it repeats its place, in percent of the image's size."""

    place: dict[str, Any]
    kind: str
    size: Size | None
    labels: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


@dataclass
class _Annotation:
    regions: list[_Region] = field(default_factory=list)
    texts: dict[str, list[str]] = field(default_factory=dict)
    """What each control says of the whole image."""


class LabelStudio(Reader):
    """Regions are objects or, with a transcription, words. A text or choice for the whole image is its caption."""

    task = ("ocr", "detection", "vqa", "caption")
    provides = ("objects", "words", "captions", "question", "answers")

    def recognise(self, source: Source) -> list[str]:
        files = source.with_suffix(".json", ".jsonl")
        return list(filter(_is_export, files)) if some_fit(files, _is_export) else []

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        return one_per_image(source, (found for file in files for found in _samples(source, file)))


def _is_export(file: str) -> bool:
    """JSON-MIN rows that are plain captions, transcriptions or answers stay with the readers of those."""
    start = head(file, 1 << 18)

    def has(keys: str) -> bool:
        return re.search(rf'"({keys})"\s*:', start) is not None

    if (
        has("data")
        and has("annotations|completions|predictions")
        and has("from_name|was_cancelled|completed_by|model_version")
    ):
        return True
    if has("original_width") and has("original_height") and has("x|points|rle") and not has("annotations|from_name"):
        return start.lstrip().startswith("[") and has("annotation_id|rotation|\\w+labels")
    is_plain = has("caption|transcription|answer") and "?d=" not in start
    return has("annotation_id") and has("annotator") and has("lead_time") and not is_plain


def _samples(source: Source, file: str) -> Iterator[tuple[str, Sample | None]]:
    rows: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for place, values in read_values(file):
        where = f"{file}, {place}"
        if not isinstance(values, dict) or isinstance(values.get("data"), dict):
            yield where, source.parse(where, values, partial(_from_task, source, file))
        else:
            rows[repr(values.get("id", where)) if "annotation_id" in values else where].append((where, values))
    for of_task in rows.values():
        *earlier, (where, values) = sorted(of_task, key=lambda row: _changed_at(Record(row[1])))
        for other, _ in earlier:
            source.attempt(other, source.leave_out, _PASSED_OVER)
        yield where, source.parse(where, values, partial(_from_row, source, file))


def _changed_at(annotation: Record) -> str:
    return str(annotation.get("updated_at", "created_at") or "")


def _from_task(source: Source, file: str, task: Record) -> Sample | None:
    finished = []
    if "predictions" in task.values and not {"annotations", "completions"} & task.values.keys():  # A file to import.
        source.notes["these labels are a model's predictions, which nobody has checked"] = 1
        finished = list(map(Record, as_list(task.get("predictions"))))
    for annotation in map(Record, as_list(task.get("annotations", "completions"))):
        if any(as_flag(annotation.get(name), name) for name in ("was_cancelled", "skipped")):
            source.leave_out("cancelled annotations are left out")
            use_whole(annotation.values)
        else:
            finished.append(annotation)
    if not finished:
        source.leave_out(_UNANNOTATED)
        task.whole("data"), task.key()
        return None
    *others, chosen = sorted(
        finished, key=lambda one: (as_flag(one.get("ground_truth"), "ground_truth"), _changed_at(one))
    )
    for other in others:
        source.leave_out(_PASSED_OVER)
        use_whole(other.values)
    data = Record(task.need("data"), source.columns)
    image = _image(source, file, data)
    return _sample(source, task.key(), image, data, _results(source, as_list(chosen.get("result")), image))


def _results(source: Source, results: list[Any], image: ImageRef) -> _Annotation:
    regions: dict[object, _Region] = {}
    texts: dict[str, list[str]] = {}
    region_texts: list[tuple[_Region, str, list[str]]] = []
    targets = set()
    for number, result in enumerate(map(Record, results)):
        kind, control = as_text(result.get("type"), "type"), as_text(result.get("from_name"), "from_name")
        identity = number if result.look("id") is None else as_id(result.get("id"))
        target = as_text(result.get("to_name"), "to_name"), as_text(result.get("item_index"), "item_index")
        if _is_region(result.look("value")):
            targets.add(target)
            value = Record(result.get("value"))
            own = _region_of(value, _size(result, image))
            region = regions.setdefault(identity, own)
            region.labels += [] if region is own else own.labels
            region_texts.append((region, control, _texts(value.get("text"))))
        elif kind in ("choices", "textarea"):
            texts.setdefault(control, []).extend(_said(Record(result.need("value"))))
        else:
            source.leave_out(f"results of the type {kind[:40]!r} are left out")
            use_whole(result.values)
    if len(targets) > 1:
        raise DataError("its regions are drawn on several images, and a task is read as one image.")
    for region, control, said in region_texts:
        if not region.labels or _is_transcription(source, control):
            region.texts += said
        elif said:
            source.unused.name(control)
    return _Annotation(list(regions.values()), texts)


def _from_row(source: Source, file: str, row: Record) -> Sample | None:
    if row.has("annotation_id") and row.get("annotation_id") is None:
        source.leave_out(_UNANNOTATED)
        use_whole(row.values)
        return None
    _changed_at(row)
    image = _image(source, file, row)
    drawn = [
        name for name, value in row.values.items() if isinstance(value, list) and value and all(map(_is_region, value))
    ]
    regions, in_order = _row_regions(source, row, drawn, image)
    texts = {}
    for name in _other_controls(source, row, drawn):
        said = [
            _said(Record(one)) if isinstance(one, Mapping) else _texts(one) for one in as_list(row.values.get(name))
        ]
        if not regions or not _is_transcription(source, name):
            texts[name] = [text for own in said for text in own]
        elif in_order and len(said) == len(regions):
            for region, own in zip(regions, said, strict=True):
                region.texts += own
        elif said:
            raise DataError(
                f"JSON-MIN does not tell which of the {len(said)} texts in `{name}` goes with which of the "
                f"{len(regions)} regions. Export the project as JSON."
            )
    return _sample(source, row.key(), image, row, _Annotation(regions, texts))


def _row_regions(source: Source, row: Record, controls: list[str], image: ImageRef) -> tuple[list[_Region], bool]:
    """The regions, and whether one control lists them all, so that their order is known.

    JSON-MIN has no ids, so what two controls say of the same place is one region.
    """
    lists = {name: as_list(row.values.get(name)) for name in controls}
    regions: dict[tuple[str, int], _Region] = {}
    for name, values in sorted(lists.items(), key=lambda pair: -len(pair[1])):
        repeats: dict[str, int] = defaultdict(int)
        for value in map(Record, values):
            own = _region_of(value, _size(value, image))
            repeats[place := repr(own.place)] += 1
            region = regions.setdefault((place, repeats[place]), own)
            region.labels += [] if region is own else own.labels
            region.texts += _texts(value.get("text")) if _is_transcription(source, name) else []
    return list(regions.values()), len(regions) in map(len, lists.values())


def _other_controls(source: Source, row: Record, drawn: list[str]) -> list[str]:
    """A row has the task's data, then `id`, the controls, and `annotator`. In another order, names must tell."""
    names = [name for name in row.values if name not in drawn and name not in row.values.hidden]
    if "id" in names and "annotator" in names[names.index("id") + 1 :] and names[0] != "id":
        controls = names[names.index("id") + 1 : names.index("annotator")]
    else:
        controls = [name for name in names if _USUAL_CONTROL.fullmatch(name) or _is_transcription(source, name)]
    named = [name for name in names if name in (source.columns.get("caption"), source.columns.get("text"))]
    return [name for name in dict.fromkeys([*controls, *named]) if name not in row.values.read]


def _is_transcription(source: Source, control: str) -> bool:
    return control == source.columns["text"] if "text" in source.columns else bool(_TRANSCRIPTION.search(control))


def _texts(value: object) -> list[str]:
    return [text for item in as_list(value) if (text := as_text(item, "text").strip())]


def _said(value: Record) -> list[str]:
    """Several choices hold together, while several texts are alternatives."""
    choices = ", ".join(_texts(value.get("choices")))
    return [choices] if choices else _texts(value.get("text"))


def _size(result: Record, image: ImageRef) -> Size | None:
    return shapes.stated_size(result.get("original_width"), result.get("original_height")) or upright_size(image)


def _image(source: Source, file: str, data: Record) -> ImageRef:
    """Label Studio serves a file under a URL of its own, and puts 8 hex digits before the name of an upload."""
    if "image" in source.columns:
        written = as_text(data.need("image"), "image")
    else:
        texts = {name: value for name, value in data.values.items() if isinstance(value, str)}
        names = [name for name, text in texts.items() if _SERVED.match(text) or is_image(text.partition("?")[0])]
        if len(names) > 1 and not data.has("image"):
            raise DataError(f"{' and '.join(names)} each name an image. Choose one with `columns: {{image: FIELD}}`.")
        written = as_text(data.values[names[0]] if len(names) == 1 else data.need("image"), "image")
    served, roots = _SERVED.match(written), source.roots(file)
    if not served and not (source.images and storage.is_remote(written)):
        return source.image(written, file)
    escaped = served[1] if served else written.partition("://")[2].partition("?")[0]
    path = "/" + unquote(escaped, errors="surrogateescape").replace("\\", "/")
    original = re.sub(r"^[0-9a-f]{8}-", "", posixpath.basename(path))
    return source.image(next((name for name in (path, original) if source.finder.look(name, roots)), path), file)


def _sample(source: Source, key: str, image: ImageRef, data: Record, annotation: _Annotation) -> Sample:
    objects, words = _objects_and_words(source, annotation.regions)
    if size := next((region.size for region in annotation.regions), None):
        image = replace(image, width=size[0], height=size[1])
    sample = shapes.boxed_sample(key, image, objects, words=words, fields=data.others("id", "image"))
    control = _chosen_control(source, annotation)
    for name in annotation.texts:
        if name != control:
            source.unused.name(name)
    if control is None:
        return sample
    texts = annotation.texts[control]
    if _is_transcription(source, control) and not words:
        return replace(sample, words=from_text("\n".join(texts)))
    if question := as_text(data.get("question"), "question"):
        return replace(sample, question=question, answers=tuple(map(Answer, texts)))
    return replace(sample, captions=tuple(texts))


def _chosen_control(source: Source, annotation: _Annotation) -> str | None:
    """The one whose text is the label of the whole image."""
    controls = [name for name, texts in annotation.texts.items() if texts and not source.ignored.covers(name)]
    if "caption" in source.columns:
        return next((name for name in controls if name == source.columns["caption"]), None)
    if len(controls) > 1 and not annotation.regions:
        raise DataError(
            f"{' and '.join(controls)} each describe the image. Choose one with `columns: {{caption: {controls[0]}}}`."
        )
    return controls[0] if len(controls) == 1 else None


def _is_region(value: object) -> bool:
    return isinstance(value, dict) and any(name in value for name in ("x", "points", "rle", "imageDataURL", "vertices"))


def _region_of(value: Record, size: Size | None) -> _Region:
    place = {name: found for name in _PLACE if (found := value.get(name)) is not None}
    labels = [as_label(label) for kind in ("", *_KINDS) for label in as_list(value.get(f"{kind}labels"))]
    kind = next((kind for kind in _KINDS if value.has(f"{kind}labels")), None)
    if kind is None:
        told_by = {"points": "polygon", "radiusX": "ellipse", "height": "rectangle", "x": "keypoint"}
        kind = next((kind for name, kind in told_by.items() if name in place), "brush")
    return _Region(place, kind, size, labels)


def _objects_and_words(source: Source, regions: list[_Region]) -> tuple[tuple[Object, ...], tuple[Word, ...]]:
    objects: list[Object] = []
    words: list[Word] = []
    for region in regions:
        shape = _shape(source, region)
        if not region.labels and not region.texts:
            if shape.box:
                source.leave_out("regions with neither a label nor a text are left out")
            objects.append(Object(""))
        objects += [replace(shape, category=label) for label in dict.fromkeys(region.labels)]
        if region.texts and shape.box:
            words.append(Word(" ".join(region.texts), shape.box, line=len(words)))
    return tuple(objects), tuple(words)


def _shape(source: Source, region: _Region) -> Object:
    if region.kind not in ("rectangle", "polygon", "ellipse"):
        return shapes.leave_out_shape(source, "", region.kind)
    if (size := region.size) is None:
        raise DataError("a region has no `original_width` and `original_height`, and its image cannot be read.")

    def pixels(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(round(value * size[axis % 2] / 100, 6) for axis, value in enumerate(values))

    if region.kind == "polygon":
        return shapes.polygon_object(source, "", pixels(as_numbers(region.place.get("points"), "each coordinate")))
    names = ("x", "y", "radiusX", "radiusY") if region.kind == "ellipse" else ("x", "y", "width", "height")
    x, y, across, down = pixels(tuple(as_number(region.place.get(name), name) for name in names))
    degrees = as_number(region.place.get("rotation", 0), "rotation")
    if region.kind == "ellipse":
        return shapes.ellipse_object(source, "", (x, y), (across, down), degrees)
    item = shapes.make_object(source, "", (x, y, round(x + across, 6), round(y + down, 6)))
    return shapes.turned_object(item, degrees, about=(x, y))

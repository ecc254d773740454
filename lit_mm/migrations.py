"""Bring what an earlier release has stored to today's version. No other code knows of earlier versions."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, DataError, warn
from lit_mm.runtime import components
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Message, Sample
from lit_mm.sources.diagnostics.accounting import tracked
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.formats.chats.media import Media
from lit_mm.sources.formats.chats.turns import SPEAKERS, as_literal, index_lists
from lit_mm.sources.formats.imagefolder import ImageFolder
from lit_mm.sources.formats.paddleocr import LINE, PaddleOcr
from lit_mm.sources.formats.question_images import images_of
from lit_mm.sources.formats.shikra import Shikra, with_box_markers
from lit_mm.sources.formats.vqa import as_written
from lit_mm.sources.formats.words import donut_wrapper, from_text
from lit_mm.sources.index.build import open_index
from lit_mm.sources.index.serialise import content_tag, has_tag, name_of, pack
from lit_mm.sources.index.table import Index
from lit_mm.sources.parsing.records import Record, as_list, as_text, as_texts
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import read_lines

Stored = dict[str, Any]

_ARGUMENTS = "datamodule_hyper_parameters"
_ANY_GRID = "idefics3_any_grid"
_FIRST_FAMILIES = [_ANY_GRID, "llava", "qwen2_vl", "qwen2_5_vl", "generic_narrow"]
"""Those of release 0.1.0, whose states name none. Their weights have learnt these box frames and token counts."""
_FIRST_RELEASE = "first_release"
"""What a run that went on from such a state has stored as its family."""


def checkpoint(stored: Mapping[str, Any]) -> Stored:
    """A checkpoint in today's version: of `lit-mm train`, or of a user's own Trainer, which has no `lit_mm`."""
    content = dict(stored)
    if record := content.get("lit_mm"):
        record = _record_from_version_1(content) if record["version"] == 1 else record
        record = record | {"version": 3, "data": _with_padding(_with_first_defaults(record["data"], content))}
        record.setdefault("classes", [])
        content["lit_mm"] = settings(record) | {"run": settings(record["run"])}
        content.setdefault(_ARGUMENTS, record["data"])  # Version 1 has them only in its record.
    if _ARGUMENTS in content:
        content[_ARGUMENTS] = _with_padding(_with_family_named(_with_first_defaults(content[_ARGUMENTS], content)))
    return content


def _with_padding(data: Stored) -> Stored:
    """Data settings from before `pad_pages`, when pages were padded and each image of SmolVLM chose its own grid."""
    return data if "pad_pages" in data else _with_any_grid(data) | {"pad_pages": True}


def _with_any_grid(stored: Stored) -> Stored:
    return stored | {"family": _ANY_GRID} if stored.get("family") == "idefics3" else stored


def _with_first_defaults(data: Stored, content: Stored) -> Stored:
    """Data settings from before checkpoint version 3, with what shaped the weights then as plain settings."""
    if "truncate" in data or "max_length" not in data:
        return data
    states = (value for value in content.values() if isinstance(value, dict) and "stream" in value)
    family = data.get("family") or next(states, {}).get("family")
    # Images gave way until the sample fitted, so a short text left them about this share.
    kept = {"truncate": True, "image_tokens": max(1, data["max_length"] * 7 // 8), "own_prompts": False}
    had_no_codec = data.get("codec") is None and family in ("gemma4", "gemma4_unified")
    return data | kept | ({"codec": "plain"} if had_no_codec else {})


def unfinished(record: Stored) -> Stored:
    """The record of a run that has not ended. Version 1 does not tell which of these settings were defaults."""
    changed = ["data.max_length", "data.codec", "data.video", "data.truncate", "data.own_prompts"]
    record = record | {"version": 2, "not_compared": changed} if record["version"] == 1 else record
    if "data.pad_pages" not in record["settings"]:
        return record | {"not_compared": [*record["not_compared"], "data.pad_pages", "data.exact_pixels"]}
    return record


def _with_family_named(data: Stored) -> Stored:
    """Of the DataModule's arguments, or of its state."""
    return data | {"family": _FIRST_FAMILIES} if data.get("family") == _FIRST_RELEASE else data


def settings(values: Stored) -> Stored:
    """A run's settings, from a checkpoint or its config.yaml. Counts were unchecked, and so may be `1e3` or false."""
    values = values | {name: _as_count(values[name]) for name in ("early_stopping", "threads") if name in values}
    if isinstance(saving := values.get("checkpoint"), dict) and "every_n_steps" in saving:
        values["checkpoint"] = saving | {"every_n_steps": _as_count(saving["every_n_steps"])}
    return values | {"data": _with_family_named(values["data"])} if "data" in values else values


def _as_count(value: object) -> object:
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


def _record_from_version_1(content: Stored) -> Stored:
    """Version 1 holds all weights, and of the settings only `model` and `data`. Its defaults become plain settings."""
    record, stream = content["lit_mm"], content["MultimodalDataModule"]["stream"] or {}
    data = {"video": "frames", **record["data"]}
    return {
        **record,
        "version": 2,
        "model": {"dtype": "float32", **record["model"]},
        "data": data,
        "run": {"seed": data["seed"], "trainer": {"accumulate_grad_batches": stream.get("accumulation", 1)}},
        "optimizer": {"name": "adamw"},
        "schedule": {"name": "cosine"},
        "lessons": {name: _lesson_from_settings(entry, data) for name, entry in data["train"].items() if entry},
        "base": {},
        "from_base": [],
        "adapted": [],
        "added_tokens": None,
    }


def _lesson_from_settings(entry: str | Mapping[str, Any], data: Mapping[str, Any]) -> Stored:
    """How an entry was shown to the model, as far as its settings tell. They do not name a default task."""
    from lit_mm.tasks import TASKS
    from lit_mm.tasks.prompts import as_prompts, default_prompts
    from lit_mm.tasks.traits import Traits, traits_of
    from lit_mm.text.templates import template_source

    keys = {} if isinstance(entry, str) else {**entry, **components.options_of(entry.get("task") or {})}
    name = components.name_of(keys.get("task"))
    is_known = bool(keys.get("task")) and components.is_ours(name, TASKS)
    traits = traits_of(components.factory_of(name, TASKS, "task")) if is_known else Traits()
    listed = () if data.get("prompts") else default_prompts().get(traits.prompt_list or "", ())
    prompts = keys.get("prompts") or keys.get("prompt") or listed
    has_no_prompt = traits.prompt_list == "pretrain" and not keys.get("chat_format")
    template = keys.get("template") or ("plain" if has_no_prompt else None)
    try:
        template = template and template_source(template)
    except ConfigError:  # Its file is gone.
        template, is_known = None, False
    return {
        "task": name if is_known else None,
        "prompts": [""] if has_no_prompt else list(as_prompts(prompts)) if prompts else [],
        "instruction": keys.get("instruction", ""),
        "max_tiles": keys.get("max_tiles") or data["max_tiles"],
        "template": template,
        "framing": traits.framing if isinstance(traits.framing, str | None) else "custom",
        "has_boxes": "objects" in traits.needs,
    }


def values_before_step_log(run_folder: Path, first_logged: float) -> list[tuple[int, str, float]]:
    """Step, name and value of the losses and scores before the step `first_logged`, from Lightning's CSV logs.

    Runs with checkpoints of version 1 kept no step log. Each start of such a run wrote a CSV file of its own.
    """
    if first_logged <= 1:
        return []
    kept: list[tuple[int, str, float]] = []
    for path in sorted(run_folder.glob("logs/version_*/metrics.csv"), key=lambda path: (len(str(path)), path)):
        found = list(_csv_values(path))
        if trained := [step for step, name, _ in found if name == "train/loss"]:
            kept = [point for point in kept if point[0] < min(trained)] + found
    return [point for point in kept if point[0] < first_logged]


def _csv_values(path: Path) -> Iterator[tuple[int, str, float]]:
    """Steps count from 1 here. Lightning counts from 0, and also gives 0 to a validation before the first step."""
    has_trained = False
    with open(path, newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.DictReader(file):
            names = [name for name, text in row.items() if text and name and name.startswith(("train/", "val/"))]
            try:
                step, values = int(row["step"]), {name: float(row[name]) for name in names}
            except (KeyError, TypeError, ValueError):  # The run was killed as it wrote this row.
                continue
            has_trained = has_trained or step > 0 or any(name.startswith("train/") for name in values)
            yield from ((step + has_trained, name, value) for name, value in values.items())


# The stream's state

REREAD = (
    "an earlier version of lit_mm took the stored fingerprint, so a change of the files cannot be ruled out. The run "
    "goes on from its step. Fields that are now read, such as options, loss flags or tools, may change text or labels. "
    "With `limit`, `holdout` or a dataset's own splits, other samples may be selected: some that were validated on "
    "may now be trained on, and the reverse."
)
OTHER_SPLIT = (
    "an earlier version of lit_mm split the data in another way, so the checkpoint may have trained on some of "
    "these samples. Score it on data of which it has seen nothing."
)
_CORRECTED = "the corrected reading of "


def stream_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A place in the training stream, in today's version.

    The fingerprints of version 1 hash the records as release 0.1.0 read them. A state with `reading` names the entries
    for which that makes a difference, so the others can still be compared.
    """
    if state.get("version") == 2:
        return {**state, "version": 3, "is_earlier": True}
    if state.get("version") != 1:
        return state
    stored = state["identity"]
    entries = [name for name in stored if name.startswith("train.")]
    return {name: value for name, value in state.items() if name != "reading"} | {
        "version": 3,
        "is_earlier": True,
        "identity": {name: value for name, value in stored.items() if not name.startswith(_CORRECTED)},
        "reread": [name for name in entries if "reading" not in state or _CORRECTED + name in stored],
    }


def reselected(datasets: Iterable[Any], reread: Collection[str]) -> list[str]:
    """The labels of the pipeline's datasets for which an earlier version may have had other samples or keys."""
    return [
        dataset.label
        for dataset in datasets
        if dataset.config.holdout
        or dataset.is_own_split
        or dataset.format == "yolo"  # Its images without a label file were samples.
        or not {"incomplete", "absent"}.isdisjoint(dataset.index.summary.provides)
        or any(overlap.fate == "drop" for overlap in dataset.overlaps)
        or dataset.earlier_keys.may_differ(dataset.label in reread and bool(dataset.config.limit))
    ]


def loader_state(state: Mapping[str, Any]) -> Stored:
    """A loader state with each key that release 0.1.0 did not store, so that its weights get the data that they know.

    Then, evaluation's images stayed in training. Shots were drawn from all splits. A question about all objects named
    no categories. A holdout went by `first_groups`. Images without a label file did not stop a run.
    """
    of_shots = {"split": "all"} if state["fewshot"] and state["fewshot"]["shots"] else {}
    of_entries = {"overlap": "keep", "name_all": False, "first_groups": True, "unlabelled": "skip", **of_shots}
    first: Stored = {
        "family": _FIRST_RELEASE,
        "entry_defaults": of_entries,
        "option_defaults": {"codec": "plain", "video": "frames", "own_prompts": False},
        "val": {},  # Its scores were computed in another way.
        "levels": None,
        "slices": [],
    }
    state = _with_family_named({**first, **state})
    if "pad_pages" in state["option_defaults"]:
        return state
    return _with_any_grid(state) | {"option_defaults": state["option_defaults"] | {"pad_pages": True}}


def first_groups(index: Index) -> NDArray[np.uint64]:
    """The groups of a holdout in release 0.1.0, as any other holdout would have samples that the weights know.

    Images went by file name, or by their whole name where one file name served several. Without an image, preference
    pairs went by their prompt, and other samples by their key.
    """
    files, places = index.numbers("file_hash"), index.numbers("path_hash")
    if len(np.unique(files)) < len(np.unique(places)):
        files = np.array([stable_hash(name_of(sample)) for sample in index], np.uint64)
    without_image = index.numbers("group_hash" if "rejected" in index.summary.provides else "key_hash")
    return np.where(places == 0, without_image, files)


# Keys in exclude files, manifests and step logs


@dataclass
class EarlierKeys:
    """Translates stored keys that their samples no longer have.

    Some hash a record as release 0.1.0 read it. For those a second index is built and cached, whose rows are those
    of `index` in the earlier reading.
    """

    index: Index
    source: Callable[[], Source]
    format: components.Spec

    def today(self, key: str, entry: str, version: int | None) -> str:
        """Today's key for a stored one, which may have `entry/` in front. A key that is not known stays as it is.

        `version` is that of the file. Version 1 holds earlier keys, and a plain list, which has none, may hold either.
        """
        if not has_tag(key):
            return key
        key = self._as_read_today(key, entry, version) if version in (1, None) else key
        forms = key, key.removeprefix(f"{entry}/")
        if any(map(self._is_present, forms)):
            return key
        meanings = (self._numbered.get(form) or self._without_spare_tag(form) for form in forms)
        return next(filter(None, meanings), key)

    def may_differ(self, is_reread: bool) -> bool:
        """Whether some samples had other keys. If the records are read otherwise today, all with a tag may."""
        return bool(self._numbered) or (is_reread and any(map(has_tag, self.index.column("key").to_pylist())))

    @cached_property
    def _numbered(self) -> dict[str, str]:
        return _by_numbered_key(self.index)

    def _without_spare_tag(self, key: str) -> str | None:
        """The key of a sample that needed a tag while it shared its id, as with a sample of another split."""
        bare, _, tag = key.rpartition("#")
        if not self._is_present(bare):
            return None
        content = pack(self.index[int(np.argmax(self.index.numbers("key_hash") == stable_hash(bare)))])[0]
        return bare if f"#{tag}" in (content_tag(content), content_tag(content, whole=True)) else None

    def _as_read_today(self, key: str, entry: str, version: int | None) -> str:
        forms = key, key.removeprefix(f"{entry}/")
        present = next((form for form in forms if self._is_present(form)), None) if version is None else None
        # Records that are alike are numbered, and those that have become alike may have passed their keys on.
        if present and not self._is_present(re.sub(r"-\d+$", "", present) + "-2"):
            return key
        row = next((self._rows[stable_hash(form)] for form in forms if stable_hash(form) in self._rows), None)
        if row is None or (meant := self.index.key(row)) == present:
            return key
        if present:
            warn(f"{key!r} is taken as a key of today. If an earlier version of lit_mm gave it, write {meant!r}.")
            return key
        return meant if key == forms[1] else f"{entry}/{meant}"

    def _is_present(self, key: str) -> bool:
        place = self._present.searchsorted(key_hash := np.uint64(stable_hash(key)))
        return key_hash in self._present[place : place + 1]

    @cached_property
    def _present(self) -> NDArray[np.uint64]:
        return np.sort(self.index.numbers("key_hash"))

    @cached_property
    def _rows(self) -> dict[int, int]:
        source = self.source()
        given = {item.name: getattr(source, item.name) for item in fields(source)}
        # CVAT's rotations were not read.
        given["ignore"] = [*source.ignored.patterns, "annotations.attributes", "object.attributes"]
        given["columns"] = {"split": "split", **source.columns}  # With any `columns`, no chat bypasses `record`.
        with suppress(DataError):
            earlier = open_index(_FirstReading(self.format), _FirstSource(**given))
            if len(earlier) == len(self.index):
                rows = {key_hash: row for row, key_hash in enumerate(earlier.numbers("key_hash").tolist())}
                numbered = _by_numbered_key(earlier).items()
                return rows | {stable_hash(first): rows[stable_hash(key)] for first, key in numbered}
        return {}


def _by_numbered_key(index: Index) -> dict[str, str]:
    """The keys with two tags, by what they were in release 0.1.0: the first tag, numbered in the file's order."""
    keys, seen, found = index.column("key"), Counter[str](), {}
    for key in keys.filter(pc.match_substring_regex(keys, r"(#[0-9a-f]{16}){2}(-\d+)?$")).to_pylist():
        shared = key.rpartition("#")[0]
        seen[shared] += 1
        found[shared if seen[shared] == 1 else f"{shared}-{seen[shared]}"] = key
    return found


class _FirstSource(Source):
    """Keeps what the latest record wrote, and hides the `objects` beside a caption, which were not read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.latest = Record({})
        self.class_numbers: dict[str, str] = {}
        """By name, the numbers that a list of Hugging Face's class labels holds."""

    @contextmanager
    def record(self, values: object, path: str = "") -> Iterator[Record]:
        written = Record(tracked(values, path, self.ignored), self.columns)
        if written.has("caption") and not written.has("turns"):
            values = {name: value for name, value in written.values.items() if name != written.field_for("objects")}
        with super().record(values, path) as record:
            yield record
        if not path:
            self.latest = written
            names, numbers = record.look("categories"), written.look("categories")
            if isinstance(numbers, list):
                self.class_numbers.update(zip(map(str, as_list(names)), map(str, numbers), strict=False))


@dataclass
class _FirstReading(Reader):
    """A format's samples, one for one, with what release 0.1.0 read in the fields that a key hashes."""

    format: components.Spec

    def _reader(self) -> Reader:
        reader: Reader = components.build(self.format, FORMATS, "format")
        return replace(reader, paths=False) if isinstance(reader, ImageFolder) else reader

    def files(self, source: Source) -> list[str]:
        return self._reader().files(source)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        assert isinstance(source, _FirstSource)
        reader, previous = self._reader(), None
        lines = (line for file in files for _, line in read_lines(file))
        for sample in reader.read(source, files):
            record = source.latest
            if isinstance(reader, PaddleOcr):  # A line's list of texts passed for a caption.
                found = LINE.fullmatch(next(lines))
                sample = Sample(images=sample.images, captions=(found[2],) if found else ())
            elif record is not previous or sample.objects:  # Of a page's several questions, only the first differs.
                with suppress(DataError, KeyError):  # What could not be read then had no earlier key.
                    sample = _first_read(reader, source, files[0], record, sample)
            previous = record
            yield sample


def _first_read(reader: Reader, source: _FirstSource, file: str, record: Record, sample: Sample) -> Sample:
    if sample.turns:
        return _first_chat(Media(source, file), record, sample, isinstance(reader, Shikra))
    if record.has("question") and record.look("image", "image_id") is not None:
        return as_written(source, record, images_of(source, file, record)) or sample
    if sample.options:
        return replace(sample, key=record.key())
    if sample.objects:
        numbers = source.class_numbers
        numbered = [replace(item, category=numbers.get(item.category, item.category)) for item in sample.objects]
        return replace(sample, objects=tuple(numbered))
    return _first_page(record, sample)


def _first_page(record: Record, sample: Sample) -> Sample:
    """Donut's questions passed for the page's text, or for the fields to extract."""
    written = record.look("text") or record.values
    wrapper = (donut_wrapper(written) if isinstance(written, str) else written) or {}
    page = replace(sample, question=None, answers=(), document=None)
    if "gt_parse" in wrapper and sample.question:
        return replace(page, document=json.dumps(wrapper["gt_parse"], ensure_ascii=False))
    if "gt_parse" in wrapper or "gt_parses" not in wrapper:
        return sample
    if isinstance(written, str):
        return replace(page, words=from_text(written))
    return replace(page, document=json.dumps(wrapper, ensure_ascii=False))


def _first_chat(media: Media, record: Record, sample: Sample, is_shikra: bool) -> Sample:
    """Only a system prompt and a list of turns were read, and of their parts only text, images and videos."""
    system = record.look("system")
    turns = [Message("system", as_text(system, "system prompt"))] if system else []
    listed = iter([media.image(name) for name in as_texts(record.look("image"))])
    images: list[ImageRef] = []
    named_by_parts: list[ImageRef] = []
    for turn in map(Record, as_list(record.need("turns"))):
        parts = [_first_part(part) for part in as_list(turn.look("value", "content", "text"))]
        for text, name in parts:
            if name:
                named_by_parts.append(media.image(name))
                images.append(media.image(name))
            else:
                images += islice(listed, text.count("<image>"))
        role = SPEAKERS[str(turn.look("from", "role")).strip().lower()]
        text = _first_joined([text for text, _ in parts])
        turns.append(Message(role, text, index_lists(turn, "boxes_seq"), index_lists(turn, "points_seq")))
    images += [image for image in listed if image not in named_by_parts]
    chat = Sample(sample.key, tuple(images), sample.videos, turns=tuple(turns))
    if is_shikra:
        return replace(chat, turns=with_box_markers(turns), objects=sample.objects, points=sample.points)
    return chat


def _first_joined(pieces: Sequence[str]) -> str:
    """Two text parts in a row were kept apart by a newline, unless one brought white space of its own."""
    text, markers = "", ("<image>", "<video>")
    for piece in pieces:
        touching = text and piece and not text[-1].isspace() and not piece[0].isspace()
        text += "\n" + piece if touching and piece not in markers and not text.endswith(markers) else piece
    return text


def _first_part(part: object) -> tuple[str, object]:
    """A part of a turn as text with markers, and the image that it names."""
    if not isinstance(part, dict):
        return as_text(part, "turn"), None
    record = Record(part)
    kind = str(record.look("type") or ("text" if record.has("text") else "image")).lower()
    if kind in ("text", "input_text", "output_text"):
        return as_literal(as_text(record.look("text"), "text")), None
    marker = {"image": "<image>", "image_url": "<image>", "input_image": "<image>", "video": "<video>"}[kind]
    return marker, None if kind == "video" else record.look("image_url", "url", "image")

"""Hugging Face datasets and img2dataset's tables: Parquet and Arrow files, with images as bytes or paths."""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, cast

from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import Label, cache_folder, hold, lock_for, replacing
from lit_mm.samples import Sample
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats.any_record import PROVIDES, TASKS, any_rows
from lit_mm.sources.formats.box_rows import BoxRow
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.formats.captions import is_download_report
from lit_mm.sources.parsing.columnar import schema_of
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import SeveralSplits, are_several, named_by

_IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp")


class Hf(Reader):
    task = TASKS
    provides = PROVIDES
    takes_box_format = True

    def recognise(self, source: Source) -> list[str]:
        # `datasets` keeps the results of its `map` calls beside the data.
        files = [file for file in source.with_suffix(".parquet", ".arrow") if source.is_file or "/cache-" not in file]
        return [file for file in files if source.is_file or not _is_sidecar(source, file)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        by_record = (
            rows
            for file in files
            for rows in source.each_record(file, partial(_rows, source, file, _features_of(file)))
        )
        return settled(source, chain.from_iterable(by_record))


def _rows(source: Source, file: str, features: Mapping[str, object], record: Record) -> Sequence[Sample | BoxRow]:
    """In img2dataset's tables, a column such as `jpg` is the image and `txt` the caption."""
    _name_classes(record, features)
    column = None if record.has("image") else next(filter(record.has, _IMAGE_COLUMNS), None)
    if column is None:
        return any_rows(source, file, record)
    if is_download_report(record) and record.get("status") != "success":
        source.leave_out("failed downloads are left out")
        use_whole(record.values)
        return []
    if record.has("txt") and record.look("txt") == record.look("caption"):
        record.get("txt")
    caption = {"caption": "txt"} if record.has("txt") and not record.has("caption") else {}
    return any_rows(source, file, Record(record.values, {"image": column, **caption, **source.columns}))


class HfDataset(Protocol):
    """A `datasets.Dataset`."""

    def to_parquet(self, path: str, /) -> object: ...


def saved_copy(dataset: HfDataset | Mapping[str, HfDataset], split: str | None) -> str:
    """A `datasets` object may be filtered, shuffled or only in memory, so its rows are written to the cache once."""
    if isinstance(dataset, Mapping):
        if split is None and are_several(dataset):
            raise SeveralSplits(dataset)
        names = list(dataset) if split is None else named_by(split, dataset)
        if len(names) != 1:
            raise ConfigError(f"set `split` to one of the DatasetDict's: {', '.join(dataset)}.")
        dataset = dataset[names[0]]
    if not hasattr(dataset, "to_parquet") or not hasattr(dataset, "_fingerprint"):
        raise ConfigError(
            f"`path` must be a path, a URL, a datasets.Dataset or a DatasetDict; not a {type(dataset).__name__}."
        )
    path = cache_folder("datasets") / f"{dataset._fingerprint}.parquet"
    hold(path)
    if not path.exists():
        with lock_for(path):
            if not path.exists():
                Label(f"a copy of the `datasets` object {path.stem}").write(path)
                with replacing(path) as draft:
                    dataset.to_parquet(str(draft))
    return str(path)


def _features_of(file: str) -> dict[str, object]:
    """Each column's type as `datasets` describes it, with the names behind the numbers of a ClassLabel."""
    try:
        return dict(json.loads((schema_of(file).metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, ValueError, TypeError):
        return {}


def _name_classes(record: Record, features: Mapping[str, object]) -> None:
    """Put names for the numbers in the record's plain columns, its categories and its `objects`."""
    of_objects = record.field_for("objects"), record.field_for("categories")
    for column, value in list(record.values.items()):
        if column in features and (column in of_objects or not isinstance(value, dict | list)):
            record.values[column] = _named(value, features[column])
        elif "." in column and column not in features:
            head, _, member = column.partition(".")
            record.values[column] = cast(dict[str, object], _named({member: value}, features.get(head)))[member]


def _named(value: object, feature: Any) -> object:
    while isinstance(feature, list) or (isinstance(feature, dict) and "_type" in feature and "feature" in feature):
        feature = next(iter(feature), None) if isinstance(feature, list) else feature["feature"]
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _named(item, feature.get(key)) for key, item in value.items()}
    if not isinstance(names := feature.get("names"), list):
        return value
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None  # -1 stands for no label.


def _is_sidecar(source: Source, file: str) -> bool:
    """Whether it is img2dataset's Parquet file of reports, which lies beside a shard, and holds no image."""
    if not posixpath.splitext(posixpath.basename(file))[0].isdecimal():
        return False
    record = source.peek(file)
    return is_download_report(record) and not any(map(record.has, ("image", *_IMAGE_COLUMNS)))

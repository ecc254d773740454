"""Hugging Face datasets: Parquet and Arrow files, with images as bytes or paths."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import Label, cache_folder, hold, lock_for, replacing
from lit_mm.samples import Sample
from lit_mm.sources.formats.any_record import PROVIDES, TASKS, any_rows
from lit_mm.sources.formats.box_rows import BoxRow
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.formats.class_labels import features_of, name_classes
from lit_mm.sources.formats.img2dataset import is_sidecar, with_image_column
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.source import Reader, Source


class Hf(Reader):
    task = TASKS
    provides = PROVIDES
    takes_box_format = True

    def recognise(self, source: Source) -> list[str]:
        # `datasets` keeps the results of its `map` calls beside the data.
        files = [file for file in source.with_suffix(".parquet", ".arrow") if source.is_file or "/cache-" not in file]
        return [file for file in files if source.is_file or not is_sidecar(source, file)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        by_record = (
            rows for file in files for rows in source.each_record(file, partial(_rows, source, file, features_of(file)))
        )
        return settled(source, chain.from_iterable(by_record))


def _rows(source: Source, file: str, features: Mapping[str, object], record: Record) -> Sequence[Sample | BoxRow]:
    name_classes(record, features)
    if (with_image := with_image_column(source, record)) is None:
        return []
    return any_rows(source, file, with_image)


class HfDataset(Protocol):
    """A `datasets.Dataset`."""

    def to_parquet(self, path: str, /) -> object: ...


def saved_copy(dataset: HfDataset | Mapping[str, HfDataset], split: str | None) -> str:
    """A `datasets` object may be filtered, shuffled or only in memory, so its rows are written to the cache once."""
    if isinstance(dataset, Mapping) and split is not None and split in dataset:
        dataset = dataset[split]
    if not hasattr(dataset, "to_parquet") or not hasattr(dataset, "_fingerprint"):
        raise ConfigError(
            "`path` must be a path, a URL, a datasets.Dataset, or a DatasetDict with `split`; "
            f"not a {type(dataset).__name__}."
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

"""Leave out the samples that a task can do nothing with, such as images in which `rec` has no object to name."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b

import numpy as np

from lit_mm.errors import DataError
from lit_mm.pipeline.datasets import Dataset
from lit_mm.runtime.cache import is_writable, replacing
from lit_mm.samples import Sample
from lit_mm.tasks import TASKS

_WORTH_CACHING = 2000


def usable_part(dataset: Dataset, task: object, usable: Callable[[Sample], bool] | None) -> Dataset:
    if usable is None:
        return dataset
    # Only our own tasks are known to show in their repr all that `usable` depends on.
    cached = len(dataset) >= _WORTH_CACHING and type(task) in TASKS.values()
    digest = blake2b(f"{dataset.index.path} {task} {dataset.adjust}".encode() + dataset.rows.tobytes(), digest_size=16)
    path = dataset.index.path.with_suffix(f".{digest.hexdigest()}.npy")
    try:
        rows = np.load(path)
    except (OSError, ValueError, EOFError):
        samples = (dataset.index[row] for row in dataset.rows.tolist())
        rows = dataset.rows[[usable(dataset.adjust(sample) if dataset.adjust else sample) for sample in samples]]
        if cached and is_writable(path.parent):
            with replacing(path) as draft, open(draft, "wb") as file:
                np.save(file, rows)
    if not len(rows):
        raise DataError(f"none of its {len(dataset):,} samples suits the task {type(task).__name__.lower()}.")
    return replace(dataset, rows=rows)

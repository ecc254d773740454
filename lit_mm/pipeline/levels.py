"""Give each entry the levels for its images of more than 8 bits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lit_mm.errors import BadSample, ConfigError, warn
from lit_mm.pipeline.datasets import Dataset, Datasets
from lit_mm.runtime.cache import cache_key
from lit_mm.sources import storage
from lit_mm.sources.index.table import Index
from lit_mm.sources.memo import recall, remember
from lit_mm.sources.storage.local import LOOKUPS, recording
from lit_mm.vision.decoding import some_deep_values
from lit_mm.vision.deep import Levels, levels_of, nearest

_MOST_SAMPLES, _MOST_DEEP_IMAGES, _MOST_IN_VAIN_IF_REMOTE = 256, 64, 4
Trained = Mapping[str, Sequence[float]]
"""Levels by train entry."""


def with_levels(datasets: Datasets, stored: Trained | None) -> tuple[Datasets, Trained | None]:
    """The entries, and the levels to store. With `stored` None, only those that the user has set apply."""
    trained = {name: (levels[0], levels[1]) for name, levels in (stored or {}).items()}
    result: Datasets = {stage: {} for stage in datasets}
    for stage in sorted(datasets, key=lambda stage: stage != "train"):
        for name, dataset in datasets[stage].items():
            levels = _given(dataset)
            if levels is None and stage == "train":
                levels = trained.get(name) or (None if stored is None else _found(dataset))
            elif levels is None and (trained or stored is not None):
                levels = _as_trained(dataset, [trained[name]] if name in trained else list(trained.values()))
            if levels and stage == "train":
                trained[name] = levels
            index = dataset.index if levels == dataset.index.levels else Index(dataset.index.path, levels)
            result[stage][name] = replace(dataset, index=index)
    return result, None if stored is None else {name: list(levels) for name, levels in trained.items()}


def _given(dataset: Dataset) -> Levels | None:
    if (given := dataset.config.levels) is None:
        return None
    if len(given) != 2 or given[0] == given[1] or not np.isfinite(given).all():
        raise ConfigError(f"{dataset.label}: `levels` must be the values of black and white, as in [0, 4095].")
    return float(given[0]), float(given[1])


def _as_trained(dataset: Dataset, trained: Sequence[Levels]) -> Levels | None:
    own = _found(dataset)
    levels = nearest(trained, own) or own
    if own and levels and (own[0] > max(levels) or own[1] < min(levels)):
        warn(
            f"{dataset.label}: its values of {own[0]:g} to {own[1]:g} lie outside training's levels, {levels[0]:g} to "
            f"{levels[1]:g}, so its images come out blank. Set its `levels`."
        )
    return levels


def _found(dataset: Dataset) -> Levels | None:
    """From the samples whose keys have the lowest hashes, so neither the seed nor the files' order matters."""
    index = dataset.index
    rows = dataset.rows[np.argsort(index.numbers("key_hash")[dataset.rows])[:_MOST_SAMPLES]]
    key = cache_key("levels", index.version, rows.tobytes())
    if (known := recall(key)) is not None:
        return (known[0], known[1]) if known else None
    found: list[np.ndarray] = []
    with recording(*LOOKUPS) as recorded:
        images = dict.fromkeys(image for row in rows.tolist() for image in index[row].images)
        for looked_at, image in enumerate(images):
            gives_up = not found and looked_at >= _MOST_IN_VAIN_IF_REMOTE and storage.is_remote(image.path)
            if gives_up or len(found) == _MOST_DEEP_IMAGES:
                break
            with suppress(BadSample):  # It is reported when it is used.
                if (values := some_deep_values(image)) is not None:
                    found.append(values)
    levels = levels_of(found)
    if not recorded.saw_remote:
        remember(key, levels or (), recorded)
    return levels

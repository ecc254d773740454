"""Shots by key, as they are stored and exchanged, and the way from those back to rows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, DataError, located
from lit_mm.fewshot.pools import Pool
from lit_mm.fewshot.shots import Shot, Shots
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.seeding import stable_hash
from lit_mm.sources import storage
from lit_mm.sources.images import is_image
from lit_mm.sources.index.table import box_hash
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_id, as_list, as_numbers
from lit_mm.sources.textfiles import read_lines

VERSION = 2
NAME = "novel_sample_dict.json"
Named = dict[str, dict[str, list[list[float]] | None]]
"""Category, then sample key, then the chosen boxes; None takes all of the category's objects in that sample."""


def key_of(pools: Sequence[Pool], pool: int, row: int) -> str:
    key = pools[pool].index.key(row)
    return f"{pools[pool].name}/{key}" if len(pools) > 1 else key


def name_shots(pools: Sequence[Pool], shots: Shots) -> Named:
    def boxes(shot: Shot) -> list[list[float]]:
        pool = pools[shot.pool]
        objects = pool.index[shot.row].objects
        return [list(objects[instance - pool.first[shot.row]].box or ()) for instance in shot.instances]

    return {name: {key_of(pools, *shot[:2]): boxes(shot) for shot in found} for name, found in shots.items()}


def _meanings(pools: Sequence[Pool], key: str, version: int | None) -> Iterator[tuple[int, NDArray[np.uint64], str]]:
    """Each way in which a listed name can mean a sample, the surest first: a pool, its hashes, and the text to find."""
    named = [(n, key.removeprefix(f"{pool.name}/")) for n, pool in enumerate(pools) if key.startswith(f"{pool.name}/")]
    for number, bare in (*named, *((n, key) for n in range(len(pools)))):
        pool = pools[number]
        yield number, pool.key_hash, pool.todays_key(bare, pool.name, version) if pool.todays_key else bare
    stem = storage.stem(key.replace("\\", "/")) if is_image(key) else key
    for number, pool in enumerate(pools):
        yield number, pool.index.numbers("file_hash"), stem


def _find_row(pools: Sequence[Pool], key: str, version: int | None) -> tuple[int, int]:
    """The pool and row of a sample, by its key or, as other code often lists them, by its image's file name."""
    for number, hashes, text in _meanings(pools, key, version):
        rows = pools[number].rows[hashes[pools[number].rows] == np.uint64(stable_hash(text))]
        if len(rows) > 1:
            raise DataError(f"{key!r} names {len(rows)} samples. List them by their keys.")
        if len(rows):
            return number, int(rows[0])
    raise DataError(f"the sample {key!r} is not in the training data. Check the entry's `split` and `exclude`.")


def find_shots(
    pools: Sequence[Pool], category: str, named: Mapping[str, list[list[float]] | None], version: int | None = None
) -> list[Shot]:
    """A category's shots from their keys. `version` is that of the details which list them, if there are any."""
    pools = [pool.widened for pool in pools]
    shots = {}
    for key, boxes in named.items():
        number, row = _find_row(pools, key, version)
        pool = pools[number]
        free = [
            int(n)
            for n in pool.instances(category, ignored_too=boxes is not None)
            if pool.first[row] <= n < pool.first[row + 1]
        ]
        chosen = free if boxes is None else []
        for box in boxes or ():
            match = next((n for n in free if pool.box_hash[n] == box_hash(box) and n not in chosen), None)
            if match is None:
                raise DataError(f"the sample {key!r} has no {category} at {box}. Have its annotations changed?")
            chosen.append(match)
        if not chosen:
            raise DataError(f"the sample {key!r} holds no {category}.")
        shots[number, row] = Shot(number, row, tuple(chosen))
    return list(shots.values())


def _details_of(path: str) -> str:
    return path.removesuffix(".json") + ".details.json"


def write_manifest(folder: Path, details: Mapping[str, Any]) -> None:
    """The plain file that other code reads, and beside it the `details` that ours needs."""
    write_text(Path(_details_of(str(folder / NAME))), json.dumps(details, indent=1, ensure_ascii=False) + "\n")
    plain = {category: list(keys) for category, keys in details["shots"].items()}
    write_text(folder / NAME, json.dumps(plain, indent=1, ensure_ascii=False) + "\n")


def check_version(details: Mapping[str, Any]) -> None:
    if details.get("version") not in range(1, VERSION + 1):
        raise ConfigError(f"the shots have the format version {details.get('version')}, not {VERSION}. Upgrade lit_mm.")


def read_manifest(path: str) -> tuple[Named, int | None]:
    """A `{category: [key]}` file and its version. The details beside it add that, and the boxes of its keys."""
    listed, boxes, version = read_document(path), {}, None
    with located(path):
        if storage.exists(_details_of(path)):
            details = read_document(_details_of(path))
            check_version(details)
            boxes, version = details["shots"], details["version"]
        named = {
            name: {key: boxes.get(name, {}).get(key) for key in map(as_id, as_list(keys))}
            for name, keys in listed.items()
        }
    return named, version


def read_tfa(folder: str, k: int) -> Named:
    """TFA's `full_box_5shot_cat_trainval.json` (COCO) or `box_5shot_cat_train.txt` (VOC).

    The JSON files list spare images, so only their annotations count.
    """
    named: Named = {}
    for name in storage.list_folder(folder).files:
        if found := re.fullmatch(rf"(?:full_)?box_{k}shot_(.+)_train(?:val)?\.(json|txt)", name):
            file, shots = f"{folder}/{name}", named.setdefault(found[1], {})
            if found[2] == "txt":
                shots.update({storage.stem(line.replace("\\", "/")): None for _, line in read_lines(file)})
                continue
            with located(file):
                for record in map(Record, as_list(read_document(file).get("annotations"))):
                    x, y, width, height = as_numbers(record.need("bbox"), "bbox", 4)
                    key = as_id(record.need("image_id"))
                    shots[key] = [*(shots.get(key) or ()), [x, y, x + width, y + height]]
    if not named:
        raise ConfigError(f"{folder} holds no {k}-shot split files, such as box_{k}shot_cat_train.txt. Check `k_shot`.")
    return named

"""Remember the outcome of a step of set-up, such as how a source was opened, for as long as the disk looks the same.

An outcome depends only on the settings, the code, and what `storage` looked up. A memo lists those
look-ups, with a hash of their results. Repeating them costs a listing per folder and at most a `stat` per file.
"""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from lit_mm.runtime.cache import Store, remove_drafts
from lit_mm.sources.storage.local import LOOKUPS, SEPARATOR, Recording, names_in


def recall(key: str) -> Any:
    """The outcome under this key. None if there is none, or if a look-up that led to it now gives another result."""
    if (content := Store("setups").read(key)) is None:
        return None
    outcome, lookups, digest = json.loads(content)
    results = ([LOOKUPS[lookup](folder + name) for name in names] for lookup, folder, names in lookups)
    return outcome if _digest(results) == digest else None


def remember(key: str, outcome: object, recorded: Recording) -> None:
    """The outcome is kept as JSON."""
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for lookup, results in _without_implied(recorded.results).items():
        for path, result in results.items():
            folder, slash, name = path.rpartition("/")
            groups[lookup, folder + slash][name] = result
    lookups = [(lookup, folder, list(by_name)) for (lookup, folder), by_name in groups.items()]
    digest = _digest(by_name.values() for by_name in groups.values())
    store = Store("setups")
    with suppress(OSError):  # A cache that is full or read-only costs the memo, not the run.
        remove_drafts(store.file(key))  # A rank that writes the same memo just now loses nothing by that.
        store.write(key, json.dumps([outcome, lookups, digest]).encode())


def _digest(results: Iterable[Iterable[str]]) -> str:
    digest = blake2b(digest_size=16)
    for group in results:
        # Two separators, as a result may hold single ones.
        digest.update((2 * SEPARATOR).join([*group, "."]).encode("utf-8", "backslashreplace"))
    return digest.hexdigest()


def _without_implied(results: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """Leave out what follows from the rest: a stamp shows that its file exists, and a listing what its folder lacks."""
    listed = {folder: set(names_in(entries)) for folder, entries in results["entries"].items() if entries}

    def is_lacking(path: str) -> bool:
        folder, name = posixpath.split(path)
        return folder in listed and listed[folder].isdisjoint((name, f"{name}/"))

    stamps = results["stamp"]
    kinds = {path: kind for path, kind in results["kind"].items() if not (kind == "file" and stamps.get(path))}
    return {
        **results,
        "kind": {path: kind for path, kind in kinds.items() if kind or not is_lacking(path)},
        "stamp": {path: stamp for path, stamp in stamps.items() if stamp or not is_lacking(path)},
    }

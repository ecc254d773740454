"""Remember how a source was opened, for as long as the disk gives the same answers to the same questions.

Finding a source's format and files depends only on the settings, the code, and what `storage` was asked. A memo holds
those questions and a hash of the answers. Asking them again costs a listing per folder and at most a `stat` per file.
"""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path

from lit_mm.runtime.cache import Store, cache_key
from lit_mm.sources.storage.local import SEPARATOR, answers_within, names_in
from lit_mm.sources.storage.witness import Witness


@dataclass(frozen=True)
class Outcome:
    path: str
    """The dataset's."""
    format: str
    index: str
    """Its file's name in the cache."""
    warnings: list[str]
    """Those that came before the index was built. The index keeps its own."""


class Memo:
    """What was found for one source with its settings. A change of the data replaces it."""

    def __init__(self, settings: object) -> None:
        self._store, self._key = Store("setups"), cache_key(settings, _code())

    def recall(self) -> Outcome | None:
        """None if there is no memo, or if anything that it depends on has changed."""
        if (content := self._store.read(self._key)) is None:
            return None
        stored = json.loads(content)
        answers = (answers_within(folder, question, names) for folder, question, names in stored["questions"])
        return Outcome(**stored["outcome"]) if _seal(answers) == stored["seal"] else None

    def keep(self, outcome: Outcome, witness: Witness) -> None:
        answers = _by_folder(_without_implied(witness.answers))
        stored = {
            "outcome": asdict(outcome),
            "seal": _seal(known.values() for known in answers.values()),
            "questions": [(folder, question, list(known)) for (folder, question), known in answers.items()],
        }
        self._store.keep(self._key, json.dumps(stored).encode())


def _seal(answers: Iterable[Iterable[str]]) -> str:
    digest = blake2b(digest_size=16)
    for group in answers:
        # Two separators, as an answer may hold single ones.
        digest.update((2 * SEPARATOR).join([*group, "."]).encode("utf-8", "backslashreplace"))
    return digest.hexdigest()


def _by_folder(answers: Mapping[str, dict[str, str]]) -> dict[tuple[str, str], dict[str, str]]:
    """For each folder and question, the answers by name."""
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for question, known in answers.items():
        for path, answer in known.items():
            folder, slash, name = path.rpartition("/")
            groups[folder + slash, question][name] = answer
    return groups


def _without_implied(answers: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """A file's stamp tells that it exists, and a folder's entries tell what it lacks."""
    listed = {folder: set(names_in(entries)) for folder, entries in answers["entries"].items() if entries}

    def is_lacking(path: str) -> bool:
        folder, name = posixpath.split(path)
        return folder in listed and listed[folder].isdisjoint((name, f"{name}/"))

    stamps = answers["stamp"]
    kinds = {path: kind for path, kind in answers["kind"].items() if not (kind == "file" and stamps.get(path))}
    return {
        **answers,
        "kind": {path: kind for path, kind in kinds.items() if kind or not is_lacking(path)},
        "stamp": {path: stamp for path, stamp in stamps.items() if stamp or not is_lacking(path)},
    }


@cache
def _code() -> str:
    """A hash of the readers and of the modules at the package's top, which hold their records."""
    sources, digest = Path(__file__).parent, blake2b(digest_size=16)
    for file in sorted([*sources.rglob("*.py"), *sources.parent.glob("*.py")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()

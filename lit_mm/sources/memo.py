"""Remember how a source was opened, for as long as the disk gives the same answers to the same questions.

Finding a source's format and files depends only on the settings, the code, and what `storage` was asked. A memo holds
those questions and a hash of the answers. Asking them again costs a listing per folder and at most a `stat` per file.
"""

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path

from lit_mm.runtime.cache import cache_folder, remove_drafts, trim_cache, write_text
from lit_mm.sources.storage.local import SEPARATOR, answers_within, names_in
from lit_mm.sources.storage.witness import Witness

VERSION = 1
_MOST_BYTES = 256 << 20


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
    """Its file is named for the settings alone, so a change of the data or the code replaces it."""

    def __init__(self, settings: object) -> None:
        name = blake2b(ascii(settings).encode(), digest_size=16).hexdigest()
        self.file = cache_folder("setups") / f"{name}.json"

    def recall(self) -> Outcome | None:
        """None if there is no memo, if it is damaged, or if anything that it depends on has changed."""
        try:
            stored = json.loads(self.file.read_bytes())
            if (stored["version"], stored["code"]) != (VERSION, _code()):
                return None
            outcome = Outcome(stored["path"], stored["format"], stored["index"], stored["warnings"])
            answers = (answers_within(folder, question, names) for folder, question, names in stored["questions"])
            if _seal(outcome, answers) != stored["seal"]:
                return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        with suppress(OSError):
            os.utime(self.file)
        return outcome

    def keep(self, outcome: Outcome, witness: Witness) -> None:
        """A cache that is full or read-only costs the memo, not the run."""
        answers = _by_folder(_without_implied(witness.answers))
        stored = {
            "version": VERSION,
            "code": _code(),
            **asdict(outcome),
            "seal": _seal(outcome, (known.values() for known in answers.values())),
            "questions": [(folder, question, list(known)) for (folder, question), known in answers.items()],
        }
        with suppress(OSError):
            remove_drafts(self.file)  # A rank that writes the same memo just now loses nothing by that.
            write_text(self.file, text := json.dumps(stored))
            trim_cache(self.file.parent, len(text), _MOST_BYTES)


def _seal(outcome: Outcome, answers: Iterable[Iterable[str]]) -> str:
    """It covers the outcome too, so that damage there shows."""
    digest = blake2b(ascii(outcome).encode(), digest_size=16)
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

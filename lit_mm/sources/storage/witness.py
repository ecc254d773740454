"""Note what a piece of work learns from the disk and what it warns of, so that its result can be kept and checked."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from lit_mm.errors import warn
from lit_mm.sources.storage.local import QUESTIONS


@dataclass
class Witness:
    answers: dict[str, dict[str, str]] = field(default_factory=dict)
    """By question, then by path. Only the questions that are here from the start are noted, and each is asked once."""
    expected: Collection[str] = ()
    """Files that are kept out of `opened`."""
    own_folder: str | None = None
    """Where the work itself writes. Its files are kept out too."""
    opened: dict[str, str] = field(default_factory=dict)
    """The stamp that each local file had when it was first opened."""
    warnings: dict[str, None] = field(default_factory=dict)
    """In their order. They are held back for the witness's owner to give, unless the work fails."""
    saw_remote: bool = False

    @classmethod
    def of_everything(cls) -> "Witness":
        return cls({question: {} for question in QUESTIONS})

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _present.set(self)
        try:
            yield
        except Exception:
            for message in self.warnings:
                warn(message)
            raise
        finally:
            _present.reset(token)


_present: ContextVar[Witness | None] = ContextVar("witness", default=None)


def ask(question: str, path: str) -> str:
    witness = _present.get()
    if witness is None or (known := witness.answers.get(question)) is None:
        return QUESTIONS[question](path)
    if path not in known:
        known[path] = QUESTIONS[question](path)
    return known[path]


def note_opening(path: str) -> None:
    witness = _present.get()
    if witness is None or path in witness.opened or path in witness.expected:
        return
    if witness.own_folder is None or not path.startswith(witness.own_folder):
        witness.opened[path] = ask("stamp", path)


def note_remote() -> None:
    if (witness := _present.get()) is not None:
        witness.saw_remote = True


def warn_of_data(message: str) -> None:
    """A warning about a dataset's files, which comes again when a later set-up does not read them."""
    if (witness := _present.get()) is None:
        warn(message)
    else:
        witness.warnings[message] = None

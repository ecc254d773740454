"""Errors and warnings for faults that the user can fix. The command line prints them without a traceback."""

import difflib
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager


class LitMMError(Exception):
    """A fault in the user's configuration, data or storage. The message says where, what and what to do."""


class ConfigError(LitMMError, ValueError):
    """An option is unknown, missing or out of range."""


class DataError(LitMMError, ValueError):
    """A file cannot be read as its format."""


class UnreadableFile(DataError):
    """A whole file cannot be read. The message names the file already."""


class BadSample(DataError):
    """One sample cannot be used; the rest of its dataset may be fine."""


class BadFile(BadSample, UnreadableFile):
    """A bad sample where the file is an image, and an unreadable file where it holds annotations."""


class MissingMedia(BadSample):
    """Its image or video file does not exist."""


class EmptyAnswer(BadSample):
    """One of its answers has no text."""


class NothingToLearn(BadSample):
    """Its list is empty and may be incomplete. That is no fault, so training takes another sample without a word."""


class SameAnswers(BadSample):
    """The two answers of a preference pair do not differ."""


class TooLong(BadSample):
    """Its answers do not fit within `max_length`."""


class OutsideImage(BadSample):
    """A box or point that its text depends on is not in the image."""


class StorageError(LitMMError, OSError):
    """A disk or server failed. This says nothing about the data, so it never counts as a bad sample."""


class LitMMWarning(UserWarning):
    """The run goes on, but its result may not be what the user meant."""


def warn(message: str) -> None:
    """The warning names the caller's module in place of its file, so that Python prints no line of our source."""
    caller = sys._getframe(1)
    module, shown = caller.f_globals["__name__"], caller.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, LitMMWarning, module, caller.f_lineno, module, shown)


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest right ones, then all."""
    names = sorted(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    near = [repr(folded[match]) for match in difflib.get_close_matches(str(name).casefold(), folded, n=3)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"{hint} Choose from: {listed or '(none)'}."


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"unknown {kind} {name!r}.{nearest(name, known)}")


def check_choice(kind: str, name: object, known: Collection[str]) -> None:
    """Refuse a name that is not known. Where the names are fixed, a `Literal` under `checked` does this."""
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, name, known)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any of our errors raised inside."""
    try:
        yield
    except LitMMError as error:
        raise type(error)(f"{where}: {error}") from None


def brief(error: BaseException) -> str:
    """Another library's error, short enough to stand inside a sentence of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120].rstrip('.')}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    """As in `a, b and 3 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)

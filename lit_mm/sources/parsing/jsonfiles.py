"""JSON and JSON Lines, told apart by content. Lists are streamed, so a file need not fit in memory."""

import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any

from lit_mm.errors import UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.textfiles import head, open_text

MAX_RECORD_CHARS = 64 << 20
_SMALL_CHARS = 1 << 20
_DECODER = json.JSONDecoder(strict=False)
_OPEN_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*\\?\Z', re.DOTALL)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def _is_open_string(text: str, at: int) -> bool:
    """Whether a string starts here and does not end. On a long text, `rfind` is far quicker than the pattern."""
    return text.rfind('"', at) == at or _OPEN_STRING.match(text, at) is not None


class _Scanner:
    """A window over a text file that grows until it holds the next JSON value, which `json` then parses.

    Streaming parsers such as ijson refuse what Python and pandas write: NaN, and ids of 64 bits or more.
    """

    def __init__(self, file: IO[str], path: str) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.line = "", 0, 1

    def _grow(self, most: float = math.inf) -> bool:
        more = self.file.read(max(1 << 16, int(min(most, 4 * (len(self.text) - self.at)))))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_char(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        if (char := self.text[self.at : self.at + 1]) and char in "{,]":
            return char
        while True:
            space = _SPACE.match(self.text, self.at)
            self.advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._grow():
                return self.text[self.at : self.at + 1]

    def skip(self, char: str) -> bool:
        found = self.next_char() == char
        self.at += found
        return found

    def value(self, limit: float) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                in_string = _is_open_string(self.text, error.pos)
                cut_off = in_string or error.pos > len(self.text) - 16
                room = limit - (len(self.text) - self.at)
                if in_string and len(self.text) - error.pos > 1 << 20:  # A whole dataset has no text so long either.
                    room = min(room, MAX_RECORD_CHARS - (len(self.text) - error.pos))
                if cut_off and room < 0:
                    raise self.error(f"a record is longer than {MAX_RECORD_CHARS:,} characters") from None
                if cut_off and self._grow(room):
                    continue
                self.advance(error.pos)
                ended = in_string or not self.text[error.pos :].strip()
                raise self.error("the file ends inside a record; is it complete?" if ended else error.msg) from None
            except (RecursionError, ValueError):
                raise self.error("a record is nested too deeply, or holds a number that is too long") from None
            if end < len(self.text) or isinstance(value, dict | list | str) or not self._grow():
                self.advance(end)
                return value

    def error(self, cause: str) -> UnreadableFile:
        return UnreadableFile(
            f"{self.path}, line {self.line}: not valid JSON: {cause}{'' if cause[-1] == '?' else '.'}"
        )


def read_values(path: str) -> Iterator[tuple[str, Any]]:
    """Each item of a JSON list, or each value of a JSON Lines file, with its place: `line 7` or `record 3`."""
    with open_text(path) as file:
        scanner = _Scanner(file, path)
        limit = math.inf  # The first value may be a whole dataset.
        count = 0
        while scanner.next_char():
            if not scanner.skip("["):
                yield f"line {scanner.line}", scanner.value(limit)
                scanner.skip(",")
                limit = MAX_RECORD_CHARS
                continue
            while not scanner.skip("]"):
                count += 1
                yield f"record {count}", scanner.value(MAX_RECORD_CHARS)
                if not scanner.skip(",") and scanner.next_char() != "]":
                    ended = not scanner.next_char()
                    raise scanner.error("the file ends inside a list; is it complete?" if ended else "expecting ','")


def read_document(path: str) -> dict[str, Any]:
    """A file that holds one JSON object."""
    values = [value for (_, value), _ in zip(read_values(path), range(2), strict=False)]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise UnreadableFile(f"{path}: expected one JSON object, found {'a list of records' if values else 'nothing'}.")
    return values[0]


def _value_at(text: str, at: int) -> Any:
    """The JSON value that starts there, or None if it is cut off or broken."""
    try:
        return _DECODER.raw_decode(text, at)[0]
    except (ValueError, RecursionError):
        return None


def first_value(path: str) -> Any:
    """The first record if it is small, else None. A line of JSON Lines may be large, as it can hold an image."""
    with open_text(path, sniffing=True) as file:
        start = file.read(_SMALL_CHARS).lstrip("\ufeff \n\t[")
        if "\n" not in start and storage.suffix(path) in (".jsonl", ".ndjson"):
            start += file.readline(MAX_RECORD_CHARS)
    return _value_at(start, 0)


def first_wrapped(path: str, wrappers: tuple[str, ...]) -> Any:
    """The first item of a list under one of `wrappers`, in a document too large for `first_value`."""
    found = re.search(rf'"(?:{"|".join(wrappers)})"\s*:\s*\[\s*(?=\{{)', head(path, _SMALL_CHARS))
    return found and _value_at(found.string, found.end())


def first_member(path: str) -> dict[str, Any] | None:
    """An object that is too large for `first_value`, cut down to its first member if that is an object too."""
    found = re.match(r'[\s\ufeff]*\{\s*"([^"]*)"\s*:\s*(?=\{)', head(path, _SMALL_CHARS))
    return {found[1]: _value_at(found.string, found.end())} if found else None


def first_key(path: str, keys: tuple[str, ...]) -> str | None:
    """Which of `keys` comes first in the file, at any depth. Far quicker than parsing a large document."""
    pattern = re.compile(rf'"({"|".join(keys)})"\s*:', re.IGNORECASE)
    with open_text(path, sniffing=True) as file:
        tail = ""
        while chunk := file.read(1 << 20):
            if found := pattern.search(tail + chunk):
                return found[1].lower()
            tail = chunk[-64:]
    return None

"""Open a text file: gzipped or not, with any byte order mark and any line ending."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import IO, cast

from lit_mm.errors import ConfigError, UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.storage.zips import check_expansion

MAX_LINE_CHARS = 64 << 20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_PROBED_BYTES = 1 << 20
"""So much of a gzip file is unpacked ahead, so that a bomb is refused before millions of its records are parsed."""
_CODE_PAGES = (
    "cp1252 for Western languages, cp1250 for Central European ones, cp1251 for Cyrillic, gbk for Chinese, "
    "cp932 for Japanese and cp949 for Korean"
)
_entry_encoding: ContextVar[str | None] = ContextVar("entry_encoding", default=None)
"""While an entry's files are read, its `encoding`, which is empty if it has none."""


def check_encoding(encoding: str | None) -> None:
    """Refuse an `encoding` that Python does not know."""
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding must name a text encoding, such as cp1252 or gbk, not {encoding!r}.") from None


@contextmanager
def decoding_as(encoding: str | None) -> Iterator[None]:
    """Read files in an entry's `encoding` within the block, also those that a user's reader opens with `read_lines`."""
    token = _entry_encoding.set(encoding or "")
    try:
        yield
    finally:
        _entry_encoding.reset(token)


def encoding_of(start: bytes, whole: Iterable[bytes]) -> str:
    """The encoding of a text that starts so: that of its byte order mark, else the entry's, else Unicode's.

    An entry's files may differ, and an encoding of one byte per character would garble UTF-8 without an error. So
    under such an encoding, the `whole` text is first tried as UTF-8.
    """
    if (marked := json.detect_encoding(start)) in _MARKED:
        return marked
    if start.count(0) > len(start) // 4:
        return "utf-16-le" if start[1::2].count(0) > start[0::2].count(0) else "utf-16-be"
    encoding = _entry_encoding.get() or "utf-8"
    is_single_byte = len("é猫".encode(encoding, "replace")) == 2
    return "utf-8" if is_single_byte and _is_utf8(whole) else encoding


def _is_utf8(pieces: Iterable[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for piece in pieces:
            decoder.decode(piece, final=len(piece) < _PROBED_BYTES)
    except UnicodeError:
        return False
    return True


class _Gzip(gzip.GzipFile):
    """Stops at a decompression bomb."""

    def __init__(self, packed: IO[bytes], path: str) -> None:
        super().__init__(fileobj=packed)
        self._packed, self._path = packed, path

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(1 << 20), b""))
        data = super().read(size)
        check_expansion(self._path, self._packed.tell(), self.tell())
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size if size >= 0 else io.DEFAULT_BUFFER_SIZE)


@contextmanager
def open_text(path: str, *, sniffing: bool = False) -> Iterator[IO[str]]:
    """Lines end in `\\n`. `sniffing` is for a look at the start, and replaces bytes that cannot be decoded."""
    try:
        with ExitStack() as stack:
            file = packed = stack.enter_context(storage.open_file(path))
            if _start_of(packed).startswith(b"\x1f\x8b"):
                file = cast(IO[bytes], stack.enter_context(_Gzip(packed, path)))
                while not sniffing and packed.tell() < _PROBED_BYTES and file.read(1 << 20):
                    pass
            start, pieces = _start_of(file), iter(lambda: file.read(_PROBED_BYTES), b"")
            encoding = encoding_of(start, islice(pieces, 1) if sniffing else pieces)
            file.seek(0)
            if encoding == "utf-8" and start.count(0) > 1 and not sniffing:  # Unmarked UTF-16 can be valid UTF-8.
                raise UnicodeError
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="replace" if sniffing else "strict"))
    except FileNotFoundError:
        raise UnreadableFile(f"{path} does not exist.") from None
    except UnicodeError:
        raise _undecodable(path, encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableFile(f"{path} is a damaged gzip file ({error}). Download it again.") from None


def _start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(256)
    file.seek(0)
    return start


def _undecodable(path: str, encoding: str) -> UnreadableFile:
    """The error that names the first such line, for which the file is read again."""
    with open_text(path, sniffing=True) as file:
        line = next((number for number, text in enumerate(lines_of(file, path), 1) if "\ufffd" in text), 1)
    fix = "Save the file as UTF-8"
    if _entry_encoding.get() is not None and encoding not in _MARKED:
        fix += f", or set `encoding`. Excel on Windows writes {_CODE_PAGES}"
    return UnreadableFile(f"{path}, line {line}: it is not {encoding.removesuffix('-sig').upper()} text. {fix}.")


def read_text(path: str) -> str:
    with open_text(path) as file:
        return file.read()


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Number and text of each line that is not blank."""
    with open_text(path) as file:
        for number, line in enumerate(lines_of(file, path), 1):
            if line := line.strip().strip("\ufeff\x1a"):
                yield number, line


def lines_of(file: IO[str], path: str) -> Iterator[str]:
    """As iterating over the file does, but a line without end is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            cause = f"it is longer than {MAX_LINE_CHARS:,} characters"
            raise UnreadableFile(f"{path}, line {number}: {cause}. Mend the line.")
        yield line


def head(path: str, chars: int = 4096) -> str:
    """The start of a file, for telling formats apart. Empty for a damaged one, whose own reader will report it."""
    with suppress(UnreadableFile), open_text(path, sniffing=True) as file:
        return file.read(chars)
    return ""


def first_lines(path: str) -> list[str]:
    """The first twenty lines, for telling formats apart. A very long one counts as several."""
    with open_text(path, sniffing=True) as file:
        return list(islice(iter(lambda: file.readline(1 << 16), ""), 20))


def first_line(path: str) -> str:
    """The first line that is not blank, for telling formats apart."""
    with open_text(path, sniffing=True) as file:
        return file.read(4096).lstrip("\ufeff \n\t").partition("\n")[0]

"""Open a text file whatever saved it: any byte order mark, UTF-16, Windows-1252, gzip, any line ending."""

import codecs
import gzip
import io
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from lit_mm.errors import UnreadableFile
from lit_mm.sources import storage
from lit_mm.sources.storage.local import warn_of_data
from lit_mm.sources.storage.zips import check_expansion

MAX_LINE_CHARS = 64 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    """Lines end in `\\n`. `sniffing` is for a look at the start: it skips the check of the whole file."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(storage.open_file(path))
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            if zipped:
                file = cast(IO[bytes], stack.enter_context(_Gzip(file, path)))
            marked = _marked_encoding(file.read(256))
            if marked and not sniffing:
                deque(_chunks(file, path), maxlen=0)
            encoding = marked or ("utf-8" if sniffing else _unmarked_encoding(file, path))
            file.seek(0)
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="replace" if sniffing else "strict"))
    except FileNotFoundError:
        raise UnreadableFile(f"{path} does not exist.") from None
    except UnicodeError as error:
        raise UnreadableFile(f"{path} is not readable text ({error}). Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableFile(f"{path} is a damaged gzip file ({error}). Download it again.") from None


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
            raise _too_long(path, number)
        yield line


def _too_long(path: str, line: int) -> UnreadableFile:
    return UnreadableFile(f"{path}, line {line}: it is longer than {MAX_LINE_CHARS:,} characters. Mend the line.")


def _chunks(file: IO[bytes], path: str) -> Iterator[tuple[int, bytes]]:
    """The whole file, each piece with the number of its first line. A JSON document may be one line of any length."""
    file.seek(0)
    line, unbroken = 1, 0
    while chunk := file.read(1 << 20):
        unbroken = 0 if any(mark in chunk for mark in b'\n\r"[') else unbroken + len(chunk)
        if unbroken > MAX_LINE_CHARS:
            raise _too_long(path, line)
        yield line, chunk
        line += chunk.count(b"\n")


def _marked_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[0::2].count(0) else "utf-16-be"
    return None


def _unmarked_encoding(file: IO[bytes], path: str) -> str:
    chunks = _chunks(file, path)
    decoder = codecs.getincrementaldecoder("utf-8")()
    line, seen_utf8 = 1, False
    try:
        for line, chunk in chunks:
            seen_utf8 |= not decoder.decode(chunk).isascii()
            line += chunk.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        line += before.count(b"\n")
        if seen_utf8 or not before.isascii():
            raise UnreadableFile(
                f"{path}, line {line}: the file is UTF-8, but this line is not. Mend the line."
            ) from None
        deque(chunks, maxlen=0)
        warn_of_data(
            f"{path} is not UTF-8 (see line {line}), so it is read as Windows-1252. If it is not, save it as UTF-8."
        )
        return "cp1252"
    return "utf-8"


def first_line(path: str) -> str:
    """The first line that is not blank, for telling formats apart."""
    with open_text(path, sniffing=True) as file:
        return file.read(4096).lstrip("\ufeff \n\t").partition("\n")[0]

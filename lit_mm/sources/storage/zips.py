"""A zip file as a tree of folders, read in place. No member is ever written to disk."""

import io
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from lit_mm.errors import BadFile, LitMMError, UnreadableFile, warn
from lit_mm.sources.storage.ranges import Span, open_ranges

_MOST_RATIO = 200
"""Text shrinks to a fiftieth at best, and a decompression bomb to a thousandth."""
_HARMLESS_BYTES = 128 << 20
_READ_AT_ONCE = 16 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""Before each member's data: a signature, and the lengths of the name and the extra field that follow."""
_USUAL_HEADER_BYTES = 512
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_UNICODE_PATH_FIELD = 0x7075


def check_expansion(name: str, packed: int, unpacked: int, harmless: int = _HARMLESS_BYTES) -> None:
    """Refuse compressed data of any kind whose sizes are those of a decompression bomb."""
    if unpacked > max(harmless, _MOST_RATIO * packed):
        raise UnreadableFile(
            f"{name} grows to over {_MOST_RATIO} times its size when unpacked, as a decompression bomb does. "
            "If you trust it, unpack it and name the result."
        )


class Zip:
    """`fetch` gives a range of the zip file's bytes. The root folder's name is the empty string."""

    def __init__(self, path: str, size: int, fetch: Callable[[Span], bytes]) -> None:
        self.path, self._size, self._fetch = path, size, fetch
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.folders: dict[str, dict[str, bool]] = defaultdict(dict, {"": {}})
        """For each folder, the names in it and whether each is a folder."""
        self._has_legacy_names = False
        for member in self._directory():
            self._add(member)
        members = self.members.values()
        if sum(member.compress_size for member in members) > size:
            raise UnreadableFile(f"{path} is damaged or a decompression bomb: its members overlap. Download it again.")
        check_expansion(path, size, sum(member.file_size for member in members), harmless=8 * _HARMLESS_BYTES)
        if self._has_legacy_names:
            warn(f"{path} has names that are not UTF-8, so they are read as code page 437. If they are not, unpack it.")

    def _directory(self) -> list[zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(open_ranges(self._fetch, self._size, 1 << 16)) as archive:
                return archive.infolist()
        except LitMMError:
            raise
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
            if self._size:
                self._fetch((self._size - 1, 1))  # zipfile reports a fault of the disk or server as a bad zip file.
            raise UnreadableFile(f"{self.path} is not a whole zip file ({error}). Download it again.") from None

    def _name(self, member: zipfile.ZipInfo) -> str:
        """Many tools write UTF-8 without saying so, or put it in an extra field beside a name in a local code page."""
        if member.flag_bits & _UTF8_NAME or member.orig_filename.isascii():
            return member.filename
        raw = member.orig_filename.encode("cp437")
        with suppress(UnicodeError):
            return (_unicode_path(member.extra, raw) or raw).decode("utf-8")
        self._has_legacy_names = True
        return member.filename

    def _add(self, member: zipfile.ZipInfo) -> None:
        written = self._name(member).replace("\\", "/")
        parts = [part for part in written.split("/") if part not in ("", ".")]
        name, is_folder = "/".join(parts), written.endswith("/")
        if not parts or "__MACOSX" in parts:
            return
        if ".." in parts:
            raise UnreadableFile(f"{self.path}: the member {written!r} points outside the zip file. Pack it again.")
        for depth, part in enumerate(parts):
            self.folders["/".join(parts[:depth])][part] = is_folder or depth < len(parts) - 1
        if is_folder:
            self.folders.setdefault(name, {})
            return
        if member.flag_bits & _ENCRYPTED:
            raise UnreadableFile(f"{self.path} is encrypted. Unpack it with its password, and name the folder.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableFile(
                f"{self.path}: {name!r} is neither stored nor deflated (its method is {member.compress_type}). "
                "Unpack the zip file, and name the folder."
            )
        if self.members.setdefault(name, member).CRC != member.CRC:
            raise UnreadableFile(f"{self.path}: two members are named {name!r}. Pack it again.")
        check_expansion(f"{self.path}: {name!r}", member.compress_size, member.file_size)

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise FileNotFoundError(f"{self.path}/{name}")
        return self.members[name]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, struct.error) as error:
            raise BadFile(f"{self.path}/{name} is damaged in its zip file ({error or 'cut off'}).") from None

    def _packed(self, member: zipfile.ZipInfo, ahead: int) -> Callable[[Span], bytes]:
        """Gives ranges of the member's data as it lies in the file. The first `ahead` bytes come with its header."""
        if not 0 <= member.header_offset < self._size:
            raise zipfile.BadZipFile("it lies outside the file")
        head = self._fetch((member.header_offset, min(_USUAL_HEADER_BYTES + ahead, self._size - member.header_offset)))
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(head)
        start = _LOCAL_HEADER.size + name_length + extra_length
        if signature != b"PK\x03\x04" or member.header_offset + start + member.compress_size > self._size:
            raise zipfile.BadZipFile("its header is wrong")

        def fetch(span: Span) -> bytes:
            first, end = start + span[0], start + span[0] + span[1]
            return head[first:end] if end <= len(head) else self._fetch((member.header_offset + first, span[1]))

        return fetch

    def _unpacked(self, name: str, *, whole: bool) -> Callable[[Span], bytes]:
        """Gives ranges of the member's content. Its checksum is verified when it is read from start to end."""
        member = self._member(name)
        with self._reading(name):
            packed = self._packed(member, member.compress_size if whole else 0)
        file = open_ranges(packed, member.compress_size, 1 if whole else 1 << 20)
        stream = zipfile.ZipExtFile(file, "r", member)  # type: ignore[call-overload]

        def fetch(span: Span) -> bytes:
            offset, length = span
            if member.compress_type == zipfile.ZIP_STORED and offset not in (0, stream.tell()):
                return packed(span)
            with self._reading(name):
                stream.seek(offset)
                if len(data := stream.read(length)) < min(length, member.file_size - offset):
                    raise zipfile.BadZipFile("it is shorter than stated")
                return data

        return fetch

    def open_file(self, name: str) -> IO[bytes]:
        size = self._member(name).file_size
        if size <= _READ_AT_ONCE:
            return io.BytesIO(self.read_bytes(name, None))
        return open_ranges(self._unpacked(name, whole=False), size, 1 << 20)

    def read_bytes(self, name: str, span: Span | None) -> bytes:
        member = self._member(name)
        if span and member.compress_type != zipfile.ZIP_STORED and member.file_size > _READ_AT_ONCE:
            raise UnreadableFile(f"{self.path}/{name} is compressed, so its images cannot be read in place. Unpack it.")
        return self._unpacked(name, whole=span is None)(span or (0, member.file_size))


def _unicode_path(extra: bytes, raw_name: bytes) -> bytes | None:
    """Info-ZIP's field: a version, the checksum of the name that it stands for, and that name in UTF-8."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        data, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_PATH_FIELD and data[:5] == struct.pack("<BI", 1, zlib.crc32(raw_name)):
            return data[5:]
    return None

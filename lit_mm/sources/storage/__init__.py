"""Files by path or fsspec URL. Local paths go straight to the system; remote ones are retried and cached.

A path may lead into a zip file, as in `data.zip/train/1.jpg`. An *archive* is a zip file, or any file of which spans
are read. Offsets mean nothing in another version of it, so each read checks that its stamp is the one it is held to.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import IO, NamedTuple
from weakref import WeakSet

from fsspec.utils import glob_translate

import lit_mm.sources.storage.reach as reach
import lit_mm.sources.storage.remote as remote
from lit_mm.errors import DataError, StorageError
from lit_mm.sources.storage.local import ABSENT, look_up, names_in, record_opening, warn_of_data
from lit_mm.sources.storage.ranges import Span
from lit_mm.sources.storage.zips import Zip

_ZIP = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
_DEEPEST = 64
_MOST_WAYS_TO_A_FOLDER = 64

_held: dict[str, str] = {}
"""The stamp that each archive must have."""
_holders: WeakSet[object] = WeakSet()
"""Those whose stamps are all in `_held`."""


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


def is_remote(path: str) -> bool:
    return reach.PROTOCOL.match(path) is not None


def normalise(path: str | os.PathLike[str]) -> str:
    """An absolute path with forward slashes, or a URL without a final slash.

    It is for places that the user gives, and never for a dataset's: the URL's server may then be a private one.
    """
    text = os.fspath(path).removeprefix("file://")
    remote.refuse_passwords(text)
    if reach.HTTP.match(text):
        reach.named_servers.add(reach.server_of(text)[0])
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")


def join(folder: str, name: str) -> str:
    if is_remote(name):
        return name
    if not is_remote(folder) or name.startswith("/"):
        return posixpath.normpath(posixpath.join(folder, name))
    scheme, _, rest = folder.rpartition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(rest, name))}"


def parent(path: str) -> str:
    folder = posixpath.dirname(path)
    return path if folder.endswith(":") else folder


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path).removesuffix(".gz"))[0]


def suffix(path: str) -> str:
    """The extension in lower case, looking through `.gz`."""
    return posixpath.splitext(path.lower().removesuffix(".gz"))[1]


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def hold_to(stamps: Mapping[str, str], holder: object) -> None:
    """From now on, reading from one of these archives fails unless it has this stamp. Repeated calls cost nothing."""
    if holder not in _holders:
        if any(_held.get(path, stamp) != stamp for path, stamp in stamps.items()):
            _holders.clear()
        _held.update(stamps)
        _holders.add(holder)


def look_again() -> None:
    """Take archives as they are now, as when a dataset is opened anew."""
    _held.clear()
    _holders.clear()


def let_grow(archive: str) -> None:
    """For the writer of an archive, who has added to its end and so moved nothing."""
    _held.pop(archive, None)


def _held_stamp(archive: str) -> str:
    if archive not in _held:
        if not (current := _stamp(archive)):
            raise FileNotFoundError(archive)
        _held[archive] = current
    return _held[archive]


def archive_of(path: str, span: Span | None) -> str | None:
    """The archive that holds these bytes, if one does."""
    return _split_at_zip(path)[0] or (path if span else None)


def _split_at_zip(path: str) -> tuple[str, str]:
    """The zip file that `path` leads into, or nothing, and the rest of the path."""
    for found in _ZIP.finditer(path):
        archive = path[: found.end()]
        # A chained URL, such as `zip://a.json::b.zip`, is fsspec's to open.
        if "::" not in archive and (archive in _held or _kind(archive) == "file"):
            return archive, path[found.end() :].strip("/")
    return "", path


def _in_zip(path: str) -> tuple[Zip | None, str]:
    archive, rest = _split_at_zip(path)
    return _zip(archive, _held_stamp(archive)) if archive else None, rest


@lru_cache(maxsize=256)
def _zip(path: str, stamp: str) -> Zip:
    _check_unchanged(path, stamp)
    return Zip(path, _size(path), partial(_read_span, path, stamp))


def inside_top_folder(path: str) -> str:
    """A zip file that holds just one folder stands for that folder. Any other path is returned as it is."""
    archive, rest = _split_at_zip(path)
    if archive:
        files, folders = list_folder(archive)
        if not files and len(folders) == 1 and rest.partition("/")[0] != folders[0]:
            inside = f"{archive}/{folders[0]}/{rest}".rstrip("/")
            if not _WILDCARD.search(rest) or expand(inside):  # Else the glob has a part for the top folder.
                return inside
    return path


def _kind(path: str) -> str | None:
    return remote.kind(path) if is_remote(path) else look_up("kind", path) or None


def is_folder(path: str) -> bool:
    """True of a zip file too, though the listing of the folder in which it lies shows it as a file."""
    archive, name = _in_zip(path)
    return name in archive.folders if archive else _kind(path) == "directory"


def exists(path: str) -> bool:
    archive, name = _in_zip(path)
    return name in archive.members or name in archive.folders if archive else _kind(path) is not None


def stamp(path: str) -> str:
    """Text that changes when the file does; empty when there is no such file."""
    archive, name = _split_at_zip(path)
    if archive and name:
        return _held_stamp(archive) if exists(path) else ""
    return _stamp(archive or path)


def _stamp(path: str) -> str:
    return remote.stamp(path) if is_remote(path) else look_up("stamp", path)


def size(path: str) -> int:
    """In bytes; 0 when there is no such file."""
    archive, name = _in_zip(path)
    if archive:
        return archive.members[name].file_size if name in archive.members else 0
    return _size(path)


def size_and_stamp(path: str) -> tuple[int, str]:
    """As `size` and `stamp`, in one look at a local file."""
    if is_remote(path) or _ZIP.search(path):
        return size(path), stamp(path)
    found = look_up("stamp", path)
    return int(found.partition(":")[0] or 0), found


def _size(path: str) -> int:
    return remote.size(path) if is_remote(path) else int(look_up("stamp", path).partition(":")[0] or 0)


def list_folder(folder: str) -> Listing:
    """Sorted names, without the litter of file managers. A folder that is absent or closed to us is empty."""
    archive, inner = _in_zip(folder)
    if archive:
        entries = list(archive.folders.get(inner, {}).items())
    elif is_remote(folder):
        entries = remote.entries(folder)
    else:
        entries = [(name.removesuffix("/"), name.endswith("/")) for name in names_in(look_up("entries", folder))]
    entries = sorted(entry for entry in entries if not is_litter(entry[0]))
    return Listing([name for name, nested in entries if not nested], [name for name, nested in entries if nested])


def walk(folder: str) -> Iterator[str]:
    """Every file below the folder. Links are followed, except those that lead back to where they were reached from."""
    visits: Counter[str] = Counter()

    def below(here: str, trail: tuple[str, ...]) -> Iterator[str]:
        real = here if is_remote(here) else look_up("real_path", here)
        if any(f"{passed}{os.sep}".startswith(real.rstrip(os.sep) + os.sep) for passed in trail):
            return
        if len(trail) > _DEEPEST:
            raise DataError(f"{here} is over {_DEEPEST} folders deep. Set `path` to a folder further down.")
        visits[real] += 1
        if visits[real] > _MOST_WAYS_TO_A_FOLDER:
            raise DataError(f"links under {folder} lead to {real} in over {_MOST_WAYS_TO_A_FOLDER} ways. Remove them.")
        files, folders = list_folder(here)
        yield from (f"{here}/{name}" for name in files)
        for name in folders:
            yield from below(f"{here}/{name}", (*trail, real))

    yield from below(folder, ())
    if twice := [real for real, count in visits.items() if count > 1]:
        warn_of_data(f"links under {folder} give {twice[0]} several names, and its files count under each.")


def expand(pattern: str) -> list[str]:
    """The files that a glob matches. `{000..015}` counts, as in the names of tar shards."""
    if counted := re.search(r"\{(\d{1,30})\.\.(\d{1,30})\}", pattern):
        first, last = counted.groups()
        found = []
        for number in range(int(first), int(last) + 1):
            name = f"{pattern[: counted.start()]}{number:0{len(first)}d}{pattern[counted.end() :]}"
            if not (files := expand(name)):
                raise DataError(f"{name} does not exist, though {pattern} names it.")
            found += files
        return found
    return sorted(match for match in _matches(pattern) if not is_litter(posixpath.basename(match)))


def _matches(pattern: str) -> list[str]:
    if not _WILDCARD.search(pattern):
        archive, name = _split_at_zip(pattern)
        is_file = exists(pattern) and not is_folder(pattern) if archive and name else _kind(pattern) == "file"
        return [pattern] if is_file else []
    top = parent(_WILDCARD.split(pattern)[0] + "_")
    # Python's own `**` would follow a link to `.` round and round.
    if _split_at_zip(top)[0] or ("**" in pattern and not is_remote(pattern)):
        return matching(re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", pattern), list(walk(top)))
    found = remote.matches(pattern) if is_remote(pattern) else names_in(look_up("matches", pattern))
    return [match for match in found if _kind(match) != "directory"]


def matching(pattern: str, paths: list[str]) -> list[str]:
    """Those of `paths` that a glob matches: `*` stays within a folder, and `**` does not."""
    return list(filter(re.compile(glob_translate(pattern)).match, paths))


def open_file(path: str) -> IO[bytes]:
    """Open for reading and seeking. Raises `FileNotFoundError` only when the file is surely absent."""
    archive, name = _split_at_zip(path)
    if archive and name:
        return _zip(archive, _held_stamp(archive)).open_file(name)
    return remote.open_file(path) if is_remote(path) else _open_local(path)


def _open_local(path: str) -> IO[bytes]:
    reach.check(path)
    record_opening(path)
    try:
        return open(path, "rb")
    except ValueError:
        raise FileNotFoundError(path) from None
    except OSError as error:
        if error.errno in ABSENT:
            raise FileNotFoundError(path) from None
        raise StorageError(f"cannot read {path}: {error.strerror}.") from error


def read_bytes(path: str, span: Span | None = None) -> bytes:
    """A whole file, or `span` (offset, length) of it."""
    archive, name = _split_at_zip(path)
    if archive and name:
        return _zip(archive, _held_stamp(archive)).read_bytes(name, span)
    if span:
        return _read_span(path, _held_stamp(path), span)
    return remote.read_bytes(path, None) if is_remote(path) else _read_local(path, None)


def _read_span(archive: str, held: str, span: Span) -> bytes:
    """The stamp is checked after the read, so that an archive which is replaced during the read is caught too."""
    check = partial(_check_unchanged, archive, held)
    try:
        if is_remote(archive):
            return remote.read_bytes(archive, span, held, check)
        data = _read_local(archive, span)
    except FileNotFoundError:
        raise _changed(archive) from None
    check()
    return data


def _check_unchanged(archive: str, held: str) -> None:
    if _stamp(archive) != held:
        raise _changed(archive)


def _changed(archive: str) -> StorageError:
    return StorageError(
        f"{archive} was changed or removed during the run, so its images may no longer fit their labels. "
        "Start the run again."
    )


def _read_local(path: str, span: Span | None) -> bytes:
    with _open_local(path) as file:
        try:
            if span is None:
                return file.read()
            file.seek(span[0])
            return file.read(span[1])
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}.") from error

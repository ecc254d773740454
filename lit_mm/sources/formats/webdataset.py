"""Tar shards in which the files of one sample share a name. Images are read in place, by their offsets."""

import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.any_record import PROVIDES, TASKS, any_rows
from lit_mm.sources.formats.box_rows import BoxRow
from lit_mm.sources.formats.box_settling import settled
from lit_mm.sources.images import is_image_or_pdf
from lit_mm.sources.parsing.jsonfiles import MAX_RECORD_CHARS
from lit_mm.sources.parsing.records import Record, as_texts, flattened
from lit_mm.sources.source import SHARD_SUFFIXES, Reader, Source
from lit_mm.sources.storage.zips import check_expansion
from lit_mm.sources.textfiles import encoding_of

Members = dict[str, ImageRef | bytes]
"""By what follows the first dot of the name."""
_ROLES = {"caption": "txt", "categories": "cls"}


class WebDataset(Reader):
    """A sample is its images with a `.txt` caption, a `.cls` label, or a `.json` record of any known kind."""

    task = TASKS
    provides = PROVIDES
    takes_box_format = True

    def recognise(self, source: Source) -> list[str]:
        return source.with_suffix(*SHARD_SUFFIXES)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        return settled(source, self._rows(source, files))

    def _rows(self, source: Source, files: Sequence[str]) -> Iterator[Sample | BoxRow]:
        for file in files:
            try:
                with storage.open_file(file) as raw:
                    groups = _groups(source, file, raw)
            except (tarfile.TarError, EOFError, zlib.error) as error:
                raise DataError(f"{file} is not a whole tar file ({error}). Download it again.") from None
            for key, members in groups.items():
                yield from source.attempt(f"{file}, sample {key}", _group_rows, source, file, key, members) or ()


def _groups(source: Source, file: str, raw: IO[bytes]) -> dict[str, Members]:
    """Nothing is ever extracted under a member's name, so no name can reach outside the cache."""
    groups: dict[str, Members] = {}
    packed_size = storage.size(file)
    with tarfile.open(fileobj=raw) as shard:
        in_place = shard.fileobj is raw  # A compressed shard has no offsets to seek to, so its images are copied.
        for member in shard:
            if not in_place:
                check_expansion(file, packed_size, member.offset_data + member.size)
            folder, name = posixpath.split(member.name.removeprefix("./"))
            stem, _, ending = name.partition(".")
            ending = ending.lower()
            if member.isdir() or storage.is_litter(name):
                continue
            if not member.isfile() or not (is_image_or_pdf(name) or ending in ("txt", "json", "cls")):
                source.unused.name(f"*.{ending}" if ending else name)
                continue
            if member.size > MAX_RECORD_CHARS * (16 if is_image_or_pdf(name) else 1) or member.issparse():
                raise DataError(f"{file}, {member.name}: {member.size:,} bytes are too many for one member.")
            members = groups.setdefault(posixpath.join(folder, stem), {})
            if ending in members:
                raise DataError(f"{file}: two members are named {member.name}.")
            if is_image_or_pdf(name) and in_place:
                members[ending] = ImageRef(file, member.name, span=(member.offset_data, member.size))
            elif content := shard.extractfile(member):
                pieces = []
                while piece := content.read(1 << 20):
                    pieces.append(piece)
                    check_expansion(file, raw.tell(), shard.fileobj.tell())
                data = b"".join(pieces)
                members[ending] = source.store(data, member.name) if is_image_or_pdf(name) and source.store else data
        # tarfile takes a header that is cut off or damaged for the end of the archive.
        shard.fileobj.seek(shard.offset)
        if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"no end marker after {len(groups)} samples")
    return groups


def _group_rows(source: Source, file: str, key: str, members: Members) -> Sequence[Sample | BoxRow]:
    try:
        texts = {
            ending: data.decode(encoding_of(data, [data])).strip()
            for ending, data in members.items()
            if isinstance(data, bytes)
        }
        values: Any = json.loads(texts.get("json", "{}"), strict=False)
    except UnicodeError as error:
        raise DataError(f"a member cannot be decoded ({error}). Set `encoding` to its own, such as cp1252.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"a member is not valid JSON: {error}.") from None
    values = {"conversations": values} if isinstance(values, list) else dict(Record(values).values)
    images = {ending: item for ending, item in members.items() if isinstance(item, ImageRef)}
    named = [str(name).partition(".")[2].lower() or name for name in as_texts(Record(values).get("image"))]
    in_order = bool(named) and all(name in images for name in named)
    order = named if in_order else sorted(images, key=lambda e: (len(e), e))
    own: dict[str, object] = {role: texts[ending] for role, ending in _ROLES.items() if ending in texts}
    own |= {"dataid": key, **({"image": [images[ending] for ending in order]} if images else {})}
    for ending in images.keys() - set(order):
        source.unused.name(f"*.{ending}")
    for name in own.keys() & values.keys():
        if values[name] and str(values[name]).strip() != own[name] and not (name == "image" and in_order):
            source.unused.name(f"json.{name}")
    listing = Record(values).field_for("image") if in_order else None
    with source.record(flattened(values, source.columns) | own) as record:
        record.values.read.update(("dataid", listing))
        return source.explained(record, partial(any_rows, source, file))

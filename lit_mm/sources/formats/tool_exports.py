"""What the readers of annotation tools' exports share: finding their files, and one sample per image."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from lit_mm.errors import ConfigError, DataError, UnreadableFile
from lit_mm.samples import Sample
from lit_mm.sources import storage
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.records import as_text
from lit_mm.sources.source import Source
from lit_mm.sources.textfiles import open_text, read_lines

_TRIED = 20


def head(file: str, chars: int = 4096) -> str:
    try:
        with open_text(file, sniffing=True) as text:
            return text.read(chars)
    except UnreadableFile:
        return ""  # The reader whose file it is will say so.


def as_label(value: object) -> str:
    """People type labels, and macOS and Windows write the same accent in two ways."""
    return unicodedata.normalize("NFC", as_text(value, "label").strip())


def some_fit(files: Sequence[str], fits: Callable[[str], bool]) -> bool:
    """Tries the first files and a spread of the others, as a folder may hold a million."""
    return any(map(fits, dict.fromkeys([*files[:_TRIED], *files[:: len(files) // _TRIED + 1]])))


def one_per_image(source: Source, found: Iterable[tuple[str, Sample | None]]) -> Iterator[Sample]:
    """The samples, each given with its place. Two for one image would each deny the other's objects."""
    described: dict[object, str] = {}
    for where, sample in found:
        if sample is not None:
            first = described.setdefault((sample.image.path, sample.image.span), where)
            if first != where:
                source.problems.append(
                    f"{where}: {first} describes the same image. Keep one, or set `path` to one folder."
                )
            yield sample


def split_by_list(source: Source, files: Sequence[str], suffix: str) -> list[str]:
    """The split's list in `ImageSets` and the annotation files that it names; without a list, the split's files."""
    listing = _split_list(source, suffix)
    if listing is None:
        return source.of_split(files)
    by_stem: dict[str, list[str]] = {}
    for file in files:
        by_stem.setdefault(storage.stem(file), []).append(file)
    chosen = []
    for number, line in read_lines(listing):
        name = re.sub(r"\s+-?[01]$", "", line).replace("\\", "/").rpartition("/")[2]
        name = storage.stem(name) if is_image(name) else name
        if name not in by_stem:
            raise DataError(f"{listing}, line {number}: there is no annotation file {name}{suffix}.")
        chosen += by_stem[name]
    return [listing, *dict.fromkeys(chosen)]


def _split_list(source: Source, suffix: str) -> str | None:
    if source.is_file and storage.suffix(source.path) == ".txt" != suffix:
        return source.path
    if source.split is None:
        return None
    for root in (source.folder, storage.parent(source.folder), storage.parent(storage.parent(source.folder))):
        for folder in (f"{root}/ImageSets/Main", f"{root}/ImageSets"):
            names = {storage.stem(name): name for name in storage.list_folder(folder).files}
            if source.split in names:
                return f"{folder}/{names[source.split]}"
            if names:
                known = ", ".join(name for name in names if "_" not in name) or ", ".join(names)
                raise ConfigError(f"{folder} has no split {source.split!r}. It has: {known}.")
    return None

"""Which files of a dataset's folder no reader used, and which of those may hold labels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from PIL import Image

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import ImageRef
from lit_mm.sources import storage
from lit_mm.sources.headers import open_image
from lit_mm.sources.images import is_image
from lit_mm.sources.source import Reader, Source, is_note
from lit_mm.sources.splits import in_split, is_split, path_split, split_name
from lit_mm.sources.textfiles import read_lines

_NAMED_ONE_BY_ONE = 3
_MOST_FOLDERS = 4
_MASK_WORDS = (
    r"masks?|labels?|annotations?|seg|segmentations?|segmentation(?:class|object)|gt|gtfine|ground_?truth|trimaps?"
)
_MASK_FOLDER = re.compile(rf"(.*[_ -])?({_MASK_WORDS})([_ -].*)?", re.IGNORECASE)
_MASK_FILE = re.compile(rf"(.+?)[_ .-]({_MASK_WORDS})([_ .-]?\w+)?", re.IGNORECASE)
_MASK_WORD = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS}|manual|mattes?)(?![a-z])")
_MEDIA = (
    *(".mp4", ".webm", ".mkv", ".mov", ".avi", ".mpg", ".mpeg", ".m4v", ".wmv", ".3gp", ".mp3", ".wav", ".flac"),
    *(".ogg", ".m4a", ".heic", ".heif", ".jxl", ".jp2", ".ico", ".psd", ".dng", ".cr2", ".nef", ".arw"),
)
_ARCHIVE = re.compile(r".*\.(zip|7z|rar|tgz|tar(\.\w+)?)")


def unused_files(source: Source, reader: Reader, used: Collection[str]) -> dict[str, int]:
    """The files under `path` that are not among those `used`, as `summarised` names them.

    A pattern of `ignore` that hid a field as well as a file gets a note.
    """
    for pattern, file, field in source.ignored.double_meanings():
        fix = f"Write `{pattern}/` for a folder alone, or a file's whole name"
        source.notes[f"`{pattern}` in `ignore` hides the field `{field}` as well as {file}. {fix}"] = 1
    unused = [file for file in source.files if file not in used and storage.parent(file) not in used]
    if source.split and unused:
        own_format, image_folders = set(reader.recognise(source)), {storage.parent(file) for file in used}

        def of_another_split(file: str, split: str = source.split) -> bool:
            if path_split(source.relative(file)):
                return not in_split(source.relative(file), split)
            return file in own_format or (is_image(file) and storage.parent(file) in image_folders)

        unused = [file for file in unused if not of_another_split(file)]
    return summarised(map(source.relative, unused))


def summarised(names: Iterable[str]) -> dict[str, int]:
    """Counts by name, where many files of one ending go by a pattern that `ignore` takes: `masks/*.png`."""
    by_ending: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        by_ending[posixpath.splitext(name)[1]][posixpath.dirname(name)].append(name)
    counts: dict[str, int] = {}
    for ending, by_folder in by_ending.items():
        if len(by_folder) > _MOST_FOLDERS:
            shared = posixpath.commonpath([folder.lstrip("/") for folder in by_folder])
            by_folder = {shared: [name for found in by_folder.values() for name in found]}
        for folder, found in by_folder.items():
            few = len(found) <= _NAMED_ONE_BY_ONE
            counts |= dict.fromkeys(found, 1) if few else {posixpath.join(folder, f"*{ending}"): len(found)}
    return counts


def possible_labels(source: Source) -> list[str]:
    """In a folder that would be read as images alone: files that may hold labels, and images that seem to be masks."""
    images = [file for file in source.files if is_image(file)]
    folders = {_folder_name(image) for image in images}
    others = [file for file in source.files if not is_image(file) and not _holds_no_labels(file, folders)]
    return _for_the_split(others, source) + seeming_masks(source)


def seeming_masks(source: Source) -> list[str]:
    images = [file for file in source.files if is_image(file)]
    return _for_the_split(sorted({*_namesake_masks(images, source), *_worded_masks(images, source)}), source)


def _folder_name(file: str) -> str:
    return posixpath.basename(storage.parent(file))


def _holds_no_labels(file: str, folders: Collection[str]) -> bool:
    """A note, a video, an archive that is not named for labels, or a list of the folders' own names."""
    name = posixpath.basename(file).lower()
    if is_note(file) or name.endswith(_MEDIA):
        return True
    if _ARCHIVE.fullmatch(name):
        return not _MASK_WORD.search(name)
    if not re.fullmatch(r"(class|label|categor).*\.txt|.*\.(names|labels)", name):
        return False
    try:
        lines = [line.strip() for _, line in islice(read_lines(file), 2 * len(folders) + 1) if line.strip()]
    except DataError:
        return False
    return len(set(lines)) == len(lines) and all(line in folders for line in lines)


def _for_the_split(files: list[str], source: Source) -> list[str]:
    """Without the files in another split's folder, or in a class that only other splits have, as MVTec's masks are."""
    if not files or not source.split or not is_split(source.split):
        return files
    own = split_name(source.split), "trainval"

    def split_of(file: str) -> str | None:
        return path_split(posixpath.dirname(source.relative(file)) + "/")

    splits_by_class = defaultdict(set)
    for image in {storage.parent(file): file for file in source.files if is_image(file)}.values():
        if split := split_of(image):
            splits_by_class[_folder_name(image)].add(split)

    def belongs(file: str) -> bool:
        splits = {split} if (split := split_of(file)) else splits_by_class[_folder_name(file)]
        return not splits or not splits.isdisjoint(own) or own[0] == "trainval"

    return list(filter(belongs, files))


def _worded_masks(images: Sequence[str], source: Source) -> list[str]:
    """Images with a mask's word in their path that others lack, where their pixels or their names bear it out."""
    words = {image: frozenset(_MASK_WORD.findall(source.relative(image).lower())) for image in images}
    fewest = min(words.values(), key=len, default=frozenset())
    plain = [image for image in images if words[image] <= fewest]
    kinds = defaultdict(list)
    for image in images:
        if not words[image] <= fewest:
            kinds[storage.parent(image), storage.suffix(image), words[image]].append(image)
    if not kinds:
        return []
    homes = defaultdict(set)
    for image in plain:
        homes[_serial(image)].add(storage.parent(image))
    beside_photos = not _is_flat(plain[0])
    masks = []
    for (folder, _, _), found in kinds.items():
        partners = [homes.get(_serial(image), ()) for image in found]
        paired_in_place = all(folder in places for places in partners)
        if paired_in_place or ((beside_photos or any(partners)) and _is_flat(found[0])):
            masks += found
    return masks


def _serial(image: str) -> tuple[str, ...]:
    """What an image's name shares with its mask's: the numbers in it, or else its first word."""
    stem = _MASK_WORD.sub("", storage.stem(image).lower())
    return tuple(re.findall(r"\d+(?!\d|bit)", stem) or re.findall(r"[^\W_]+", stem)[:1])


def _is_flat(path: str) -> bool:
    """Whether a few colours fill nearly all of it, as they do in a mask that is painted, blurred or a JPEG."""
    try:
        with open_image(ImageRef(path), whole=True) as image:
            small = image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
    except BadSample:
        return False
    counts = sorted((count for count, _ in small.getcolors(64 * 64) or ()), reverse=True)
    return sum(counts[:32]) >= 0.95 * 64 * 64


def _namesake_masks(images: Sequence[str], source: Source) -> list[str]:
    """Images that are named after another image, and whose own name, folder or pixels are those of a mask."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[storage.stem(image).casefold()].append(image)
    is_flat: dict[tuple[str, str], bool] = {}

    def flat(image: str) -> bool:
        """One look per folder and ending is enough."""
        place = storage.parent(image), storage.suffix(image)
        if place not in is_flat:
            is_flat[place] = _has_few_values(image)
        return is_flat[place]

    def in_mask_folder(image: str) -> bool:
        return any(map(_MASK_FOLDER.fullmatch, source.relative(image).split("/")[:-1]))

    masks = []
    for stem, namesakes in by_stem.items():
        if (suffixed := _MASK_FILE.fullmatch(stem)) and suffixed[1] in by_stem:
            masks += namesakes
        elif len(namesakes) > 1:
            for is_mask in (in_mask_folder, flat):
                found = list(filter(is_mask, namesakes))
                if 0 < len(found) < len(namesakes):
                    masks += found
                    break
    return masks


def _has_few_values(path: str) -> bool:
    """Whether it is a lossless image with one channel and a handful of values, as a mask of class numbers is."""
    try:
        with open_image(ImageRef(path), whole=True) as image:
            return image.format != "JPEG" and image.mode in ("1", "L", "P") and image.getcolors(32) is not None
    except BadSample:
        return False

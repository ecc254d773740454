"""Find the image files that annotations name, however the names were spelt, and the pages that the names ask for."""

import base64
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import ImageRef, Sample
from lit_mm.sources import storage
from lit_mm.sources.splits import is_split

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".jfif", ".ppm", ".pgm", ".avif")
MOST_PAGES = 1000
"""Of one document in one sample."""
Place = tuple[str, tuple[int, int] | None, tuple[int, ...]]
"""A file, where in it an image lies if it holds many, and the pages that are named."""
PAGE_MARK = "#page="
_NOTE = re.compile(r"/(readme[^/]*|licen[cs]e)\.pdf$", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|JVBERi0)[\w+/=\s-]{32,}")
"""How JPEG, PNG, GIF, WebP and PDF files begin."""
_EXPORTED = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+$", re.IGNORECASE)
"""What Roboflow puts after the name of each version of an image."""
_DERIVED = re.compile(
    r"(?<=[^/])([ _-]+(aug(mented)?[_-]?\d*|[hv]?flip(ped)?|mirror(ed)?|copy ?\(?\d*\)?)"
    r"|[ _-]+(rotated?[_-]?\d+|rot[_-]?(90|180|270))|(?<=\d)[ _-]+rot[_-]?\d+"  # Not `black_rot_12`.
    r"|__[\d.]+__\d+___\d+)+$",
    re.IGNORECASE,
)
"""How the names of augmented versions end, of a file manager's copies, and of DOTA's tiles."""


def original_of(path: str) -> str:
    """A name that an image shares with its siblings: `a/cat` for `a/cat.png` and `a/cat_flip.jpg`.

    Roboflow's `train/cat_jpg.rf.HASH.jpg` is `cat` in whichever split it lies.
    """
    stem, exported = _EXPORTED.subn("", posixpath.splitext(path)[0] if is_image(path) else path)
    if exported:
        *folders, name = stem.split("/")
        stem = "/".join([*(folder for folder in folders if not is_split(folder)), name])
    return _DERIVED.sub("", stem)


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_image_or_pdf(name: str) -> bool:
    file = name.partition(PAGE_MARK)[0]
    return is_image(file) or file.lower().endswith(".pdf")


def pictures_in(files: Sequence[str]) -> list[str]:
    """The images, and the PDFs but those that came with them: a lone one in a folder of its own, or their original."""
    images = [file for file in files if is_image(file)]
    pdfs = [file for file in files if file[-4:].lower() == ".pdf" and not _NOTE.search(file)]
    if not pdfs:
        return images
    stems, crowds = set(map(original_of, images)), Counter(map(storage.parent, [*images, *pdfs]))
    own = [pdf for pdf in pdfs if not images or (pdf[:-4] not in stems and crowds[storage.parent(pdf)] > 1)]
    return list(filter({*images, *own}.__contains__, files))


def _page_numbers(text: str) -> tuple[int, ...]:
    pages: list[int] = []
    for part in re.split("[,;]", text):
        found = re.fullmatch(r"\s*(\d{1,9})(?:\.0)?\s*(?:[-\N{EN DASH}]\s*(\d{1,9})\s*)?", part)
        if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
            raise DataError(f"pages are counted from 1, and written as in 3, 2-4 or 1,3; not as {text[:60]!r}.")
        pages += range(int(found[1]), int(found[2] or found[1]) + 1)[: MOST_PAGES + 1]
        if len(pages) > MOST_PAGES:
            raise DataError(f"{text[:60]!r} names over {MOST_PAGES:,} pages. Name those that the sample is about.")
    return tuple(dict.fromkeys(pages))


def with_pages(image: ImageRef, text: str) -> ImageRef:
    """The pages go into the image's name, as in `a.pdf#page=2,3`, and with that into the sample's key."""
    return replace(image, name=image.name + PAGE_MARK + ",".join(map(str, _page_numbers(text))))


def named_pages(image: ImageRef) -> tuple[int, ...]:
    """The image's `page`, or before it is measured those in its name. None at all stands for the whole file."""
    if image.page:
        return (image.page,)
    return _page_numbers(image.name.partition(PAGE_MARK)[2]) if PAGE_MARK in image.name else ()


def first_page(image: ImageRef) -> int:
    return next(iter(named_pages(image)), 1)


def place_of(image: ImageRef) -> Place:
    """Equal for two names of one picture."""
    return image.path, image.span, named_pages(image)


def by_document(images: Sequence[ImageRef]) -> list[list[ImageRef]]:
    """Measured images, with the pages that one name gave in one list."""
    documents: list[list[ImageRef]] = []
    for image in images:
        first = documents[-1][0] if documents else None
        if first and first.page != image.page and (first.path, first.name) == (image.path, image.name):
            documents[-1].append(image)
        else:
            documents.append([image])
    return documents


def check_one_page(sample: Sample) -> None:
    if len(sample.images) > 1 and len(by_document(sample.images)[0]) > 1:
        raise BadSample(f"its labels or its task are for one page, and {sample.image} has several. Name one in `page`.")


def embedded_or_named(name: object) -> object:
    """The bytes of an image that is written as base64 or as a data URL. Any other name stays as it is."""
    is_embedded = isinstance(name, str) and (name.startswith("data:") or _BASE64_IMAGE.fullmatch(name))
    return from_base64(str(name)) if is_embedded else name


def from_base64(text: str) -> bytes:
    is_url = text.startswith("data:")
    try:
        return base64.b64decode(text.partition(",")[2] if is_url else text, altchars=b"-_")
    except ValueError:
        raise DataError(f"an image's data{' URL' * is_url} is not valid base64.") from None


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=256)
def _own_names(root: str) -> tuple[str, str]:
    name = _loose(posixpath.basename(root))
    return name, name.removesuffix(".zip")


@dataclass
class _Folder:
    names: frozenset[str]
    subfolders: list[str]
    _loose: dict[str, list[str]] = field(default_factory=dict)

    def spelling(self, name: str, any_ending: bool) -> str | None:
        """The file or folder that `name` means: itself, else the only one that differs in case, accents or ending."""
        if name in self.names:
            return name
        if not self._loose:
            for real in self.names:
                self._loose.setdefault(_loose(real), []).append(real)
                if is_image(real):
                    self._loose.setdefault(_loose(storage.stem(real)) + ".*", []).append(real)
        found = self._loose.get(_loose(name), [])
        if any_ending and not found:
            found = self._loose.get(_loose(storage.stem(name) if is_image(name) else name) + ".*", [])
            found = found or self._loose.get(_loose(name) + ".pdf", [])
        return found[0] if len(found) == 1 else None


class ImageFinder:
    """Looks names up in folder listings, which costs one call per folder and not one per image."""

    def __init__(self) -> None:
        self._folders: dict[str, _Folder] = {}
        self._last_root: dict[tuple[str, ...], str] = {}
        self.found = 0
        self.missing = 0
        self.first_missing = ""
        self.used: set[str] = set()
        """The roots under which images were found."""
        self.searched: set[str] = set()
        """Folders that would change if an image were added or renamed."""

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            files, folders = storage.list_folder(path)
            self._folders[path] = _Folder(frozenset([*files, *folders]), folders)
        return self._folders[path]

    def subfolders(self, path: str) -> list[str]:
        return self._folder(path).subfolders

    def _under(self, root: str, parts: Sequence[str], any_ending: bool) -> str | None:
        path = root
        for part in parts:
            real = part if part.startswith(".") else self._folder(path).spelling(part, any_ending)
            if real is None:
                return None
            path = storage.parent(path) if real == ".." else f"{path.rstrip('/')}/{real}"
        return path

    def look(self, name: str, roots: tuple[str, ...]) -> str | None:
        """The path of `name` under the first root that has it.

        Folders at the front of a name are dropped only when it is absolute, as when it was written on another
        machine, or when they repeat the root's own name.
        """
        if storage.is_remote(name):
            return name
        parts = [part for part in name.split("/") if part not in ("", ".")]
        absolute = re.match(r"/|[A-Za-z]:/", name) is not None
        if absolute and storage.exists(name):
            return name
        # Another ending is the last resort: masks are often named as their photos are.
        for any_ending, start in product((False, True), range(len(parts))):
            for root in roots:
                fits = not start or absolute or _loose(parts[start - 1]) in _own_names(root)
                if fits and (path := self._under(root, parts[start:], any_ending)):
                    self._last_root[roots] = root
                    self.used.add(root)
                    return path
        return None

    def find(self, name: object, roots: tuple[str, ...], size: tuple[int, int] | None = None) -> ImageRef:
        """A missing image keeps the path that it should have, and becomes a bad sample when it is read."""
        if not isinstance(name, str | int) or not str(name).strip():
            raise DataError(f"an image must be named by its path, not by {str(name)[:60]!r}.")
        text, has_pages, pages = str(name).strip().replace("\\", "/").partition(PAGE_MARK)
        if (path := self.look(text, roots)) is None:
            path = storage.join(self._last_root.get(roots, roots[0]), text)
            self.missing += 1
            self.first_missing = self.first_missing or text
            if len(self.searched) < 256:
                self.searched.update((storage.parent(path), *roots))
        else:
            self.found += 1
            if len(self.searched) < 256:
                self.searched.add(storage.parent(path))
        image = ImageRef(path, text, *(size or (None, None)))
        return with_pages(image, pages.partition("&")[0]) if has_pages else image

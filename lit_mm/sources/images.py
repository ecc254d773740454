"""Find the image files that annotations name, however the names were spelt."""

import base64
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef
from lit_mm.sources import storage
from lit_mm.sources.splits import is_split

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".jfif", ".ppm", ".pgm", ".avif")
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{32,}")
"""How JPEG, PNG, GIF and WebP files begin."""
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
        text = str(name).strip().replace("\\", "/")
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
        return ImageRef(path, text, *(size or (None, None)))

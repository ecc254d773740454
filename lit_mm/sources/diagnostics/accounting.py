"""Which fields of a dataset's records no reader used.

A record is handed to a reader as `Fields`, a dict that notes the keys that are looked up in it and in the dicts
inside it. Afterwards `UnusedFields.add` counts all others. So a field that no reader knows of is named, at any
depth and in any format, without a list of known fields.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from lit_mm.errors import ConfigError

_MOST_NAMES = 200
_MOST_REMEMBERED = 4096
_OTHERS = "(further fields)"


class Ignore:
    """An entry's `ignore`: names or glob patterns of fields and files to pass over in silence."""

    def __init__(self, patterns: str | Iterable[str] | None = None) -> None:
        if isinstance(patterns, str):
            patterns = [patterns]
        if isinstance(patterns, Mapping) or not isinstance(patterns, Iterable | None):
            raise ConfigError(f"ignore must list fields and files, as in [area, '*.xml'], not {patterns!r}.")
        self.patterns = tuple(sorted({str(pattern).replace("\\", "/") for pattern in patterns or ()}))
        self.matched: set[str] = set()
        self._files: dict[str, str] = {}
        self._fields: dict[str, str] = {}
        """By pattern, the first file and the first field that it hid."""
        remembered = lru_cache(_MOST_REMEMBERED)  # Every record asks about the same few fields.
        self.hides_field, self.covers_part_of = remembered(self._hides_field), remembered(self._covers_part_of)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def covers(self, *names: str) -> bool:
        """Whether a pattern matches one of the names, in any case."""
        return bool(self._matching(names))

    def _matching(self, names: Iterable[str]) -> list[str]:
        folded = [name.casefold() for name in names]
        found = [
            pattern
            for pattern in self.patterns
            if any(name == pattern.casefold() or fnmatchcase(name, pattern.casefold()) for name in folded)
        ]
        self.matched.update(found)
        return found

    def _hides_field(self, path: str) -> bool:
        found = self._matching([path])
        for pattern in found:
            self._fields.setdefault(pattern, path)
        return bool(found)

    def double_meanings(self) -> list[tuple[str, str, str]]:
        """Each pattern that hid both a file and a field, with the two. `text` beside `text/` is meant that way."""
        both = [pattern for pattern in self._fields if pattern in self._files and f"{pattern}/" not in self.patterns]
        return [(pattern, self._files[pattern], self._fields[pattern]) for pattern in both]

    def _covers_part_of(self, path: str, separator: str) -> bool:
        """`area` covers `annotations.area`, and `masks` or `masks/` covers `train/masks/a.png`."""
        if not self.patterns:
            return False
        parts = path.split(separator)
        spans = ((start, end) for start in range(len(parts)) for end in range(start + 1, len(parts) + 1))
        names = {separator.join(parts[start:end]): end < len(parts) for start, end in spans}
        if separator != "/":
            return self.covers(*names)
        found = self._matching([*names, *(f"{name}/" for name, is_folder in names.items() if is_folder)])
        for pattern in found:
            self._files.setdefault(pattern, path)
        return bool(found)


class Fields(dict[Any, Any]):
    """A dict that notes what is read through `[]` and `get`. Going over its items reads nothing."""

    __slots__ = ("hidden", "ignore", "path", "read")

    def __init__(self, values: Mapping[Any, Any], path: str = "", ignore: Ignore | None = None) -> None:
        super().__init__(values)
        self.path, self.ignore = path, ignore
        self.read: set[object] = set()
        self.hidden = {key for key in values if ignore.hides_field(self.path_of(key))} if ignore else ()
        """The keys that `ignore` names by their whole path. A reader is to treat them as absent."""

    def path_of(self, key: object) -> str:
        name = str(key) or "(unnamed)"
        return f"{self.path}.{name}" if self.path else name

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if key not in self.read:
            self.read.add(key)
            if isinstance(value, dict | list):
                value = self[key] = tracked(value, self.path_of(key), self.ignore)
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self and key not in self.hidden else default

    def whole(self, key: Any) -> Any:
        """The value, with all inside it counted as read."""
        self.read.add(key)
        return use_whole(super().__getitem__(key))


def tracked(value: Any, path: str = "", ignore: Ignore | None = None) -> Any:
    """`value` with `Fields` for its dicts. Those deeper inside follow as they are read."""
    if isinstance(value, dict):
        return value if isinstance(value, Fields) else Fields(value, path, ignore)
    if isinstance(value, list) and _holds_containers(value):
        return [tracked(item, path, ignore) for item in value]
    return value


def use_whole(value: Any) -> Any:
    """Count everything in `value` as read: for JSON that is itself the label, such as a tool's arguments."""
    if isinstance(value, Fields):
        for key in value:
            value.whole(key)
    elif isinstance(value, list) and _holds_containers(value):
        for item in value:
            use_whole(item)
    return value


def _holds_containers(items: list[Any]) -> bool:
    return not {dict, list, Fields}.isdisjoint(map(type, items))


class UnusedFields:
    """How often each field, by its dotted path, had a value that was not read."""

    def __init__(self, ignore: Ignore) -> None:
        self.counts: Counter[str] = Counter()
        self._ignore = ignore

    def add(self, value: object) -> None:
        """Count what is unread in a value that was `tracked`."""
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, Fields):
                for key, inner in item.items():
                    if key in item.read:
                        pending += [inner] if isinstance(inner, Fields | list) else ()
                    elif inner not in (None, "", [], {}):
                        self.name(item.path_of(key))
            elif isinstance(item, list) and _holds_containers(item):
                pending += item

    def name(self, path: str) -> None:
        """Count an unused value, also one that no dict holds, such as a column of a label file."""
        if path in self.counts:
            self.counts[path] += 1
        elif not self._ignore.covers_part_of(path, "."):
            self.counts[path if len(self.counts) < _MOST_NAMES else _OTHERS] += 1

"""Where a dataset is, and what every reader needs to walk it."""

import posixpath
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, TypeVar, cast

from lit_mm.errors import ConfigError, DataError, UnreadableFile, check_choice
from lit_mm.samples import ImageRef, Sample
from lit_mm.sources import class_lists, storage
from lit_mm.sources.conditions import Conditions
from lit_mm.sources.diagnostics.accounting import Ignore, UnusedFields, tracked, use_whole
from lit_mm.sources.diagnostics.field_kinds import advice, proposed_columns
from lit_mm.sources.diagnostics.passed_over import SCORE, explanation, passed_over, speaks_against
from lit_mm.sources.images import ImageFinder, embedded_or_named, is_image, is_image_or_pdf, pictures_in
from lit_mm.sources.pages import with_pages_of
from lit_mm.sources.parsing.box_formats import BoxFormatSpec, parse_box_format
from lit_mm.sources.parsing.jsonfiles import first_key
from lit_mm.sources.parsing.records import FIELDS, RECORD_SUFFIXES, Record, as_text, is_json, peek, read_records
from lit_mm.sources.parsing.tables import plain_name
from lit_mm.sources.splits import folder_split, in_split, is_split, path_split, split_name
from lit_mm.sources.storage.reach import HTTP
from lit_mm.sources.textfiles import check_encoding, read_lines

T = TypeVar("T")
SHARD_SUFFIXES = (".tar", ".tgz")
_MOST_PLACES = 10_000
_MOST_WATCHED = 256
_MOST_OTHER_SPLITS = 5
_ALL_LOOKED_AT, _THEN_ONE_IN = 2000, 13
"""After so many records without a doubt, only some are searched for labels passed over, and any with new fields."""
_FROM_1 = "no class is 0, so the list of classes may count from 0 or from 1"
_LIKE_SPLIT = frozenset(("subset", "set", "partition", "dataset", "datasplit", "splitname"))
"""Fields, by their folded names, that give a record's split where their value is the name of one."""
_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|source|citation|changelog|notice|authors|terms)\b.*|.*\.(md|rst|pdf|html?|py|sh|ipynb)",
    re.IGNORECASE,
)


def is_note(path: str) -> bool:
    """Whether the file is written for people, and so holds no labels."""
    return _NOTE.fullmatch(posixpath.basename(path)) is not None


@dataclass
class Source:
    """A dataset's location, as the user gave it. Readers also report through it."""

    path: str
    images: str | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    ignore: str | Sequence[str] | None = None
    box_format: BoxFormatSpec | None = None
    encoding: str | None = None
    unlabelled: str | None = None
    only: Mapping[str, object] = field(default_factory=dict)
    """The entry's `where`."""
    wants_pairs: bool = False
    """Whether the task trains on preference pairs, so that each pair is to be a sample of its own."""
    wants_every_image: bool = False
    """Whether an image that no record names is a sample too, as it is for `lit-mm predict`."""

    def __post_init__(self) -> None:
        storage.look_again()
        self.path = storage.inside_top_folder(storage.normalise(self.path))
        self.images = None if self.images is None else storage.inside_top_folder(storage.normalise(self.images))
        self.split = None if self.split is None else str(self.split)
        if not isinstance(self.columns, Mapping):
            raise ConfigError(f"columns must map roles to fields, as in {{image: file}}, not {self.columns!r}.")
        for role in self.columns:
            check_choice("column role", role, FIELDS)
        parse_box_format(self.box_format)
        check_encoding(self.encoding)
        self.ignored = Ignore(self.ignore)
        if not storage.exists(self.path) and not (re.search(r"[*?[{]", self.path) and self.files):
            raise ConfigError(
                f"{self.path} does not exist. "
                "Set `path` to an annotation file, a folder, a glob, or hf://datasets/OWNER/NAME."
            )
        if self.images is not None and not (HTTP.match(self.images) or storage.is_folder(self.images)):
            raise ConfigError(f"{self.images} is not a folder. Set `images` to the folder of the image files.")
        self.conditions = Conditions(self.only)
        self.finder = ImageFinder()
        self.needs: Collection[str] | None = ()
        """The parts of a sample that the entry's task needs, if it names one. None if it uses no labels."""
        self.categories: list[str] = []
        """Every category that the dataset declares, also those without an object."""
        self.supercategories: dict[str, str] = {}
        """By category, where the dataset groups them."""
        self.problems: list[str] = []
        """Records that could not be read."""
        self.notes: Counter[str] = Counter()
        """What was left out or assumed, and how often."""
        self.left_out: dict[str, list[str]] = {}
        """For notes of `leave_out`: where each thing was."""
        self.splits: set[str] = set()
        """Those that the dataset has been seen to have."""
        self.is_split_by_record = False
        """Whether the files were chosen because their records may name the `split`, and not by their paths."""
        self.where = self.path
        """The file and the record that are being read."""
        self.unused = UnusedFields(self.ignored)
        self.also_read: set[str] = set()
        """Files that a reader used, beside those that its `files` lists and the samples' images."""
        self.store: Callable[[bytes, str], ImageRef] | None = None
        """Set while an index is built: keeps an image that exists only inside a record."""
        self.readable: Callable[[ImageRef], ImageRef] = lambda image: image
        """Where an image can be read right now: those of `store` reach their own path only with the index."""
        self.doubts: dict[str, tuple[int, str]] = {}
        """By sign of a misreading: how many samples show it, and the first one's place with the cause and fix."""
        self._found: dict[Hashable, object] = {}
        self._roots: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._last_roots = lru_cache(1)(self.roots)
        self._peeked: dict[str, Record] = {}
        self._last_images: tuple[ImageRef, ...] = ()
        self._explained = 0
        self._shapes: set[tuple[object, ...]] = set()
        self._has_class_0 = False
        self._paged: Record | None = None
        """The record that is being read, if it has a field for pages."""
        self._named_splits: defaultdict[str, set[str | None]] = defaultdict(set)

    def _refuse_only_zips(self, files: Sequence[str]) -> None:
        zips = [file for file in files if file.lower().endswith(".zip")]
        if zips and all(file in zips or is_note(file) for file in files):
            names = ", ".join(map(self.relative, zips[:8])) + ", ..." * (len(zips) > 8)
            raise ConfigError(f"{self.path} holds only zip files ({names}). Set `path` to one of them: {zips[0]}")

    @cached_property
    def is_folder(self) -> bool:
        return storage.is_folder(self.path)

    @cached_property
    def is_file(self) -> bool:
        return not self.is_folder and storage.exists(self.path)

    @cached_property
    def folder(self) -> str:
        if self.is_folder:
            return self.path
        return storage.parent(self.path if self.is_file else re.split(r"[*?[{]", self.path)[0] + "_")

    @cached_property
    def files(self) -> list[str]:
        """Every file that `path` covers and `ignore` does not."""
        if self.is_file:
            return [self.path]
        found = storage.walk(self.path) if self.is_folder else storage.expand(self.path)
        files = [file for file in found if not self.ignores_file(file)]
        self._refuse_only_zips(files)
        return files

    def ignores_file(self, path: str) -> bool:
        return bool(self.ignored) and self.ignored.covers_part_of(self.relative(path), "/")

    def relative(self, path: str) -> str:
        return path.removeprefix(self.folder).lstrip("/") if path.startswith(self.folder + "/") else path

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [file for file, suffix in zip(self.files, self._suffixes, strict=True) if suffix in suffixes]

    @cached_property
    def _suffixes(self) -> list[str]:
        return [sys.intern(storage.suffix(file)) for file in self.files]

    @cached_property
    def image_stems(self) -> dict[str, str]:
        """Each image under `path`, by its path without the extension."""
        return {posixpath.splitext(file)[0]: file for file in pictures_in(self.files)}

    @cached_property
    def record_files(self) -> list[str]:
        """Files that may hold many records: in a folder, those that are not named after one image."""
        if not self.is_folder:
            others = (file for file in self.files if not is_image_or_pdf(file))
            return [file for file in others if storage.suffix(file) not in SHARD_SUFFIXES]
        stems = {posixpath.basename(stem) for stem in self.image_stems} - {"train", "val", "valid", "test", "metadata"}
        found = [file for file in self.with_suffix(*RECORD_SUFFIXES, ".token") if storage.stem(file) not in stems]
        crowded = {folder for folder, n in Counter(map(storage.parent, found)).items() if n > 2048}
        return [file for file in found if storage.parent(file) not in crowded]

    def peek(self, file: str) -> Record:
        if file not in self._peeked:
            self._peeked[file] = peek(file, self.columns, self.ignored)
        return self._peeked[file]

    def of_split(self, files: Sequence[str]) -> list[str]:
        """Those of `files` whose path, or whose records' own `split` field, can serve the split."""
        if self.split is None:
            self.splits |= self._splits_of(files)
            return list(files)
        chosen = [file for file in files if in_split(self.relative(file), self.split)]
        is_the_rest = self.split == "train" and "train" in self._splits_of(files)
        if not chosen and (is_the_rest or in_split(posixpath.basename(self.folder), self.split)):
            chosen = [file for file in files if not path_split(self.relative(file))]
        if not chosen and len(files) <= 2048:
            chosen = [file for file in files if not is_image_or_pdf(file) and self._may_name_splits(file)]
            self.is_split_by_record = True
        if files and not chosen:
            raise self.lacking_split(files)
        return chosen

    def lacking_split(self, files: Sequence[str]) -> ConfigError:
        known = sorted({name for file in files if (name := path_split(self.relative(file)))})
        fix = f"It has: {', '.join(known)}." if known else "It has no splits: remove `split`, or use `holdout`."
        return ConfigError(f"{self.path} has no split {self.split!r}. {fix}")

    def _may_name_splits(self, file: str) -> bool:
        record = self.peek(file)
        if record.has("split") or record.has_any(_LIKE_SPLIT) or storage.stem(file) == "metadata":
            return True
        return is_json(file) and first_key(file, ("split", *_LIKE_SPLIT)) is not None

    def _splits_of(self, files: Sequence[str]) -> set[str]:
        """Those that the files' paths name. Beside a val or test file, files of records that name none are to train."""
        named = {path: path_split(path) for path in map(self.relative, files)}
        names, rest = set(filter(None, named.values())), [path for path, name in named.items() if name is None]
        has_train = not names.isdisjoint(("train", "trainval"))
        is_one_per_image = any(is_image(file) or file not in self.record_files for file in files[:1])
        if is_one_per_image and rest and (2 * len(rest) > len(files) or not has_train):
            return set()  # A class called `train` or `test_tube`, or a photo called `test.jpg`.
        if names and rest and not has_train:
            return names | {"train"}
        others = sorted({storage.stem(path.partition("/")[0]) for path in rest}) if len(names) > 1 else []
        return names | set(others[:_MOST_OTHER_SPLITS])

    def roots(self, file: str, *usual: str) -> tuple[str, ...]:
        """The folders in which the images of an annotation file may be, the likeliest first."""
        here, name = storage.parent(file), "" if self._one_per_image else storage.stem(file)
        if (here, name, *usual) not in self._roots:
            split = split_name(name) or folder_split(posixpath.basename(here)) or split_name(self.split or "")
            bases = [self.images] if self.images else [here, storage.parent(here), self.folder]
            found: list[str] = []
            for base in bases:
                for holder in (base, *self._subfolders(base, ("images", "image", "imgs", "img", "jpegimages"))):
                    inner = self.finder.subfolders(holder)
                    splits = [folder for folder in inner if split and folder_split(folder) == split]
                    splits.sort(key=lambda folder: folder not in name)
                    named = self._subfolders(
                        holder, [name.lower(), *(folder.lower() for folder in (*usual, self.split or ""))]
                    )
                    found += [*named, *(f"{holder}/{folder}" for folder in splits), holder]
            found += self._subfolders(storage.parent(here), ["data"]) if not self.images else []  # FiftyOne's.
            self._roots[(here, name, *usual)] = tuple(dict.fromkeys([self.images, *found] if self.images else found))
        return self._roots[(here, name, *usual)]

    @cached_property
    def _one_per_image(self) -> bool:
        """Then the files' names say nothing of a split or of a folder of images."""
        shards = [] if self.is_folder else self.with_suffix(*SHARD_SUFFIXES)
        return not self.is_file and not 0 < len(self.record_files) + len(shards) <= 64

    def _subfolders(self, folder: str, names: Iterable[str]) -> list[str]:
        real = {name.lower(): name for name in self.finder.subfolders(folder)}
        return [f"{folder}/{real[name]}" for name in names if name in real]

    def image(self, name: object, file: str, size: tuple[int, int] | None = None) -> ImageRef:
        """The image that a record of `file` names, or holds as base64 or as bytes."""
        image = self._image(name, file, size)
        return with_pages_of(self._paged, image, self.readable(image), self.doubt_field) if self._paged else image

    def _image(self, name: object, file: str, size: tuple[int, int] | None) -> ImageRef:
        if isinstance(name, list) and len(name) == 1:
            name = name[0]
        if isinstance(name, ImageRef):
            return name
        if isinstance(name, Mapping):
            name = name.get("bytes") or name.get("path") or name.get("url") or name.get("file_name")
        name = embedded_or_named(name)
        if isinstance(name, bytes) and self.store is not None:
            return self.store(name, "")
        return self.finder.find(name, self._last_roots(file), size)

    def name_of_image(self, path: str) -> str:
        """Its place under the folder of images, which stays the same when the dataset moves."""
        root = self.images or self.folder
        return path.removeprefix(root + "/") if path.startswith(root + "/") else posixpath.basename(path)

    def paired_image(self, path: str) -> ImageRef:
        """An image that was found by listing a folder."""
        self.finder.found += 1
        self.finder.used.add(folder := storage.parent(path))
        if (self.images or not self.is_folder) and len(self.finder.searched) < _MOST_WATCHED:
            self.finder.searched.add(folder)  # It may lie outside `files`, where a renamed image would go unseen.
        return ImageRef(path, self.name_of_image(path))

    def class_name(self, name: str) -> str:
        """The name that the dataset's list of classes gives a code. Without a list, a code is its own name."""
        lists = self.once(_class_lists) if class_lists.CODE.fullmatch(name) else {}
        found = {names[name] for names in lists.values() if name in names}
        if lists and len(found) != 1:
            files = ", ".join(map(self.relative, lists))
            raise DataError(
                f"the class {name} has {len(found) or 'no'} names in {files}, where names without a code count from 0. "
                f"Write each class there once, as in `{name},NAME`. To train on the codes, set `ignore: [{files}]`."
            )
        self._has_class_0 |= name == "0"
        if self._has_class_0 or self.only:
            self.doubts.pop(_FROM_1, None)
        elif any(isinstance(names, class_lists.Counted) for names in lists.values()):
            fix = f"Write each name's code before it in {', '.join(map(self.relative, lists))}, as in `1,NAME`."
            self.doubt(_FROM_1, f"{_FROM_1}. {fix}")
        if found:
            self.notes[f"the classes get their names from {', '.join(map(self.relative, lists))}"] = 1
        return plain_name(found.pop() if found else name)

    def attempt(self, where: str, parse: Callable[..., T], *arguments: object) -> T | None:
        """`parse(*arguments)`. A `DataError` is kept as a problem at `where`, so that reading can go on."""
        outer, self.where = self.where, where
        try:
            return parse(*arguments)
        except UnreadableFile as error:
            self.problems.append(str(error))
        except DataError as error:
            self.problems.append(f"{where}: {error}")
        finally:
            self.where = outer
        return None

    def leave_out(self, note: str, where: str | None = None) -> None:
        """Count something in the current record that is not read, and keep its place for `lit-mm check`."""
        self.notes[note] += 1
        if self.notes[note] <= _MOST_PLACES:
            self.left_out.setdefault(note, []).append(where or self.where)

    def doubt(self, sign: str, cause: str, *, note: str = "", count: int = 1, where: str | None = None) -> None:
        """Count a sign that labels are misread, by default in the current record. `cause` ends with the fix.

        It stops the run, unless the entry names its format or its task. `note` says how the record is then read.
        """
        seen, first = self.doubts.get(sign, (0, f"{where or self.where}: {cause}"))
        self.doubts[sign] = seen + count, first
        if note:
            self.notes[note] += 1

    def doubt_field(self, name: str, cause: str) -> None:
        """`doubt` what a field means. `cause` follows the field's name."""
        self.doubt(f"`{name}`", f"`{name}` {cause}")

    def explained(self, record: Record, parse: Callable[[Record], T]) -> T:
        """`parse` of a record whose fields have no fixed meaning, with a doubt if a field that it left could matter."""
        try:
            made = parse(record)
        except DataError as error:
            if self.problems or isinstance(error, UnreadableFile) or not (fix := advice(record)):
                raise
            has_image = proposed_columns(record).keys().isdisjoint(("image", "image_id"))
            cause = error if has_image else "cannot tell which field is the image."
            raise DataError(f"{cause} The record has: {record.shown()}. {fix}") from None
        self._explained += 1
        filled = tuple(filter(dict(record.values).get, record.values))
        is_spared = self._explained > _ALL_LOOKED_AT and self._explained % _THEN_ONE_IN and filled in self._shapes
        if is_spared and not self.doubts and not speaks_against(record):
            return made
        self._shapes.add(filled)
        row: Any = made[0] if isinstance(made, list) and made else made
        sample = getattr(row, "sample", row)  # A row of boxes holds its sample.
        if isinstance(sample, Sample):
            has_boxes = sample is not row or any(item.box for item in sample.objects)
            repeats, self._last_images = sample.images == self._last_images, sample.images
            found = passed_over(record, sample, row.objects if has_boxes else None, repeats)
            if found and found[1] not in self.conditions.wanted:
                self._doubt_passed_over(record, *found, sample)
        return made

    def _doubt_passed_over(self, record: Record, sign: str, name: str, sample: Sample) -> None:
        self.doubt(sign, "" if sign in self.doubts else explanation(record, sign, name, sample))

    def once(self, find: Callable[..., T], *arguments: Hashable) -> T:
        """`find(self, *arguments)`, worked out once for this source: for what takes a pass over whole files."""
        if (find, arguments) not in self._found:
            self._found[find, arguments] = find(self, *arguments)
        return cast(T, self._found[find, arguments])

    @contextmanager
    def record(self, values: object, path: str = "") -> Iterator[Record]:
        """The values as a record. When the block ends, the fields that it did not read are counted as unused.

        `path` is where the record stands in its file, such as `annotations`, and goes before its fields' names.
        """
        record = Record(tracked(values, path, self.ignored), self.columns)
        outer, self._paged = self._paged, record if record.has("page") else None
        try:
            yield record
        finally:
            self._paged = outer
        self.unused.add(record.values)

    def parse(self, where: str, values: object, parse: Callable[[Record], T], path: str = "") -> T | None:
        """`parse` of one record, with its unused fields counted and a `DataError` kept as a problem at `where`."""

        def counted() -> T:
            with self.record(values, path) as record:
                made = parse(record)
                if path == "annotations" and (name := speaks_against(record)):
                    self._doubt_passed_over(record, SCORE, name, Sample())
                return made

        return self.attempt(where, counted)

    def each_record(
        self, file: str, parse: Callable[[Record], T | None], parsed: Iterable[tuple[str, object]] | None = None
    ) -> Iterator[T]:
        """`parse` of each record of the file that is in the split. `parsed` is as for `read_records`."""

        def if_in_split(record: Record) -> T | None:
            if self.takes(file, record) and self.conditions.keep_record(record):
                return self.explained(record, parse)
            use_whole(record.values)  # What the other splits hold is not this entry's to name.
            return None

        def count_beside(values: Mapping[str, object]) -> None:
            self.unused.add(tracked(dict(values), "", self.ignored))

        is_barren = parsed is None and self.once(_split_of_file, file) != "test"  # A test set may withhold its labels.
        notes_before = self.notes.copy() if is_barren else self.notes
        for place, values in read_records(file, self.columns, count_beside, parsed):
            if (result := self.parse(f"{file}, {place}", values, if_in_split)) is not None:
                is_barren = is_barren and result == []
                yield result
        for note, count in (self.notes - notes_before).items() if is_barren else ():
            if note in self.left_out:
                fix = f"Mend it, or set `ignore: [{self.relative(file)}]`."
                self.doubt("a file without samples", f"it gives no sample, as {note}. {fix}", count=count, where=file)

    def each_line(self, file: str, parse: Callable[[str], T | None]) -> Iterator[T]:
        """`parse` of each line of the file that is not blank, with a `DataError` kept as that line's problem."""
        for number, line in read_lines(file):
            if (result := self.attempt(f"{file}, line {number}", parse, line)) is not None:
                yield result

    def takes(self, file: str, record: Record) -> bool:
        """Whether the record is in the `split`. Without one, all are. The splits that records name are noted.

        A record that names none is in its file's split, or else in the train split.
        """
        of_file = self.once(_split_of_file, file)
        own = self._split_of(record, file, of_file)
        if own and of_file and not split_name(own) and is_split(self.split or of_file):
            own = of_file  # In `train.json`, `easy` and `hard` are parts of the train split.
        if own not in (named := self._named_splits[file]):
            named.add(own)
            self.splits.update(name or of_file or "train" for name in named if name != "" and any(named))
        if self.split is None:
            return True
        if own is None:
            return not self.is_split_by_record or in_split(of_file or "train", self.split)
        if not own and not in_split(self.relative(file), self.split):
            self.notes["records with an empty split are left out"] += 1
            return False
        return not own or in_split(own, self.split)

    def _split_of(self, record: Record, file: str, of_file: str | None) -> str | None:
        """None if the record has no field for it."""
        read = record.get if self.split else record.look
        if record.has("split"):
            own = read("split")
            return as_text(own, "split") if self.split or isinstance(own, str) else ""
        if of_file:
            return None
        for name in sorted(_LIKE_SPLIT) if record.has_any(_LIKE_SPLIT) else ():
            if is_split(str(record.look(name))):
                return str(read(name))
        image = record.look("image") if storage.stem(file) == "metadata" else None  # Hugging Face's image folders.
        return path_split(posixpath.dirname(image) + "/") if isinstance(image, str) else None


def _class_lists(source: Source) -> dict[str, dict[str, str]]:
    """By file. A list that has codes among its names, as one of digits and letters does, explains none."""
    files = source.files if source.is_folder else class_lists.files_around(source.folder)
    named = [file for file in filter(class_lists.is_class_list, files) if not source.ignores_file(file)]
    unread = [file for file in named if not class_lists.holds_labels(file, source.peek(file))]
    lists = {file: names for file in unread if (names := class_lists.names_by_code(file))}
    lists = {file: names for file, names in lists.items() if names.keys().isdisjoint(names.values())}
    source.also_read.update(lists)
    if not source.is_folder:
        source.finder.searched.update(map(storage.parent, files))  # A list may yet be put there.
    return lists


def _split_of_file(source: Source, file: str) -> str | None:
    return path_split(source.relative(file))


class Reader:
    """A file format. Subclasses list a source's annotation files and yield its samples."""

    task: ClassVar[str | tuple[str, ...]] = "caption"
    """The task that an entry gets when it names none; of several, the first that the data can serve."""
    provides: ClassVar[tuple[str, ...]] = ()
    """The fields of `Sample` that the format can fill. It breaks the tie when a folder holds several formats."""
    loose: ClassVar[bool] = False
    """True for a format that takes almost any text or record, and so gives way to one that claims the same files."""
    last_resort: ClassVar[bool] = False
    """True for tables that often lie beside annotations of another format, and are detected only where none is."""
    takes_box_format: ClassVar[bool] = False
    """True for a format that leaves open how boxes are written. Any other refuses `box_format`."""

    def recognise(self, source: Source) -> list[str]:
        """The files that are surely in this format."""
        return []

    def files(self, source: Source) -> list[str]:
        """The files to read. The index is built again when one of them changes."""
        return source.of_split(self.recognise(source) if source.is_folder else source.files)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        """Yield the samples of `files`, the annotation files that the entry's `path` covers."""
        raise NotImplementedError

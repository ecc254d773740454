"""Choose a source's format, and open its index. A memo spares the choice while the files stay the same."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lit_mm.errors import ConfigError, DataError, warn
from lit_mm.runtime import components
from lit_mm.runtime.cache import cache_folder, cache_key, hold
from lit_mm.sources import storage
from lit_mm.sources.diagnostics import passed_over
from lit_mm.sources.diagnostics.accounting import tracked
from lit_mm.sources.diagnostics.doubts import REFUSED_SHARE, quotes_the_record
from lit_mm.sources.diagnostics.field_kinds import advice
from lit_mm.sources.diagnostics.unused_files import possible_labels, summarised
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.formats.fields import tables_of_fields
from lit_mm.sources.formats.hf import Hf
from lit_mm.sources.formats.llava import is_surely_chat, shows_media
from lit_mm.sources.formats.preferences import Preferences
from lit_mm.sources.index.build import current_index, open_index, readers_hash
from lit_mm.sources.index.table import Index, Summary
from lit_mm.sources.memo import recall, remember
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import Record, read_records
from lit_mm.sources.parsing.tables import SUFFIXES, advice_on_tables, fold, top_rows
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import SeveralSplits, are_several
from lit_mm.sources.storage.local import LOOKUPS, recording
from lit_mm.sources.storage.reach import confined
from lit_mm.sources.textfiles import decoding_as

_NAMED = 40
"""The most fields, or files, in one message, and the most warnings about single files."""
_OF_ANY_TABLE = {"captions", "label_table", "hf", "imagefolder"}
"""The formats that may claim a table of fields to extract."""
_NO_PAIRS = (
    "holds no rejected answers. Name the two fields with `columns: {chosen: FIELD, rejected: FIELD}`. "
    "Single answers with a label, as KTO has them, are no pairs: `task: chat` trains on the desirable ones."
)


class Outcome(NamedTuple):
    format: str
    index_file: str
    """Its name in the cache. Empty if the files were not read, as they hold several splits."""
    splits: list[str]
    warnings: list[str]
    """Those that came before the index was built. The index keeps its own."""


def _about_records(source: Source, files: Sequence[str]) -> str | None:
    """The first record among the files, and the `columns` that would read it."""
    for file in files[:_NAMED]:
        with suppress(DataError, StopIteration):
            header = {} if source.peek(file).values else _unknown_header(file)
            if not (header or source.peek(file).values):
                continue
            values = next(read_records(file, header or source.columns))[1]
            record = Record(tracked(values, "", source.ignored), source.columns)
            other = " If all other fields are to be extracted as JSON, set `task: extract`." * record.has("image")
            if record.has("image_id") and not record.has("image"):
                other = " If the images are not beside it, set `images` to their folder."
            fix = advice(record) or f"Say which is which with `columns`, or write one record for each sample.{other}"
            return f"The first record of {source.relative(file)} has: {record.shown()}. {fix}"
    return None


def _unknown_header(file: str) -> dict[str, str]:
    """The widest row of plain words at a table's top, as `columns` that make it the header."""
    rows = (row.names for row in top_rows(file)) if storage.suffix(file) in SUFFIXES else ()
    of_words = (names for names in rows if all(re.fullmatch(r"[^\W\d][\w ]*", name) for name in names))
    return {name: name for name in max(of_words, key=len, default=())}


def _refuse_labels_passed_over(source: Source) -> None:
    """Reading the folders' names as labels would pass for a success."""
    if not (files := possible_labels(source)):
        return
    names = summarised(map(source.relative, files))
    sentences = [
        f"{source.path}: cannot tell the format of {listed(names)}, which may hold the labels.",
        _about_records(source, source.record_files) or advice_on_tables(files),
        f"To take the folders' names as labels, set `ignore: {list(names)[:_NAMED]}`, or `format: imagefolder`.",
    ]
    raise ConfigError(" ".join(filter(None, sentences)))


def _chats_give_way(source: Source, claims: Mapping[str, set[str]], needs: Collection[str]) -> bool:
    """Whether what passes for chats is more likely a log of a model's guesses, beside the folder's own labels."""
    chats = claims["llava"]
    if any(is_surely_chat(source, file) for file in chats):
        return False
    others = [name for name, files in claims.items() if name != "llava" and not files <= chats]
    if "turns" in needs and not any(set(needs) & set(FORMATS[name].provides) for name in others):
        return False
    if any(name != "imagefolder" and not FORMATS[name].last_resort for name in others):
        return True
    return bool(others) and not any(shows_media(source, file) for file in chats)


def _claims(source: Source, needs: Collection[str]) -> list[str]:
    """The formats that recognise some of the files. A loose one gives way where another claims the same files."""
    if Preferences().recognise(source):
        return ["preferences"]
    if Hf().recognise(source):  # Parquet records would also pass for those of the other formats.
        return ["hf"]
    claims = {name: set(files) for name, reader in FORMATS.items() if (files := reader().recognise(source))}
    if source.is_folder and "llava" in claims and _chats_give_way(source, claims, needs):
        del claims["llava"]
    taken = {file for name, files in claims.items() if not FORMATS[name].loose for file in files}
    found = [name for name, files in claims.items() if not (FORMATS[name].loose and files <= taken)]
    annotated = [name for name in found if name != "imagefolder"]
    return [name for name in annotated if not FORMATS[name].last_resort] or annotated or found


def detect(source: Source, needs: Collection[str] = (), bare_images: bool = False) -> str:
    """The one format that the files are in. Among several, the one that has what the task `needs` is taken."""
    found = _claims(source, needs)
    if "document" in needs and set(found) <= _OF_ANY_TABLE and tables_of_fields(source):
        found = ["fields"]
    if len(found) > 1:
        found = [name for name in found if set(needs) & set(FORMATS[name].provides)] or found
    source.notes.clear()
    only_tables = bool(found) and all(FORMATS[name].last_resort for name in found)
    if bare_images and only_tables and source.image_stems and source.box_format is None:
        return "imagefolder"  # A table lists only the images that have labels.
    if found == ["imagefolder"] and not bare_images:
        _refuse_labels_passed_over(source)
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"{source.path} holds several formats ({', '.join(found)}). Choose one with `format`.")
    if source.is_file and storage.suffix(source.path) in (".json", ".jsonl") and not source.peek(source.path).values:
        next(read_values(source.path), None)  # Broken JSON has a better message than ours.
    about = _about_records(source, source.record_files) or advice_on_tables(source.files)
    formats = f"{'If it is in another format, set' if about else 'Set'} `format` to one of: {', '.join(FORMATS)}."
    sentences = [f"cannot tell the format of {source.path}.", about, formats]
    raise ConfigError(" ".join(filter(None, sentences)))


def open_source(
    source: Source,
    format: components.Spec | None = None,
    needs: Collection[str] = (),
    bare_images: bool = False,
    *,
    one_split: bool = False,
) -> tuple[str, Reader, Index]:
    """The format's name, its reader and the source's index. With `one_split`, it may raise `SeveralSplits`."""
    named = components.build(format, FORMATS, "format") if format else None
    names_pairs = isinstance(named, Preferences) or "rejected" in source.columns
    source.wants_pairs = "rejected" in needs or (names_pairs and not needs)
    source.needs = None if bare_images else needs
    hold(Path(source.path))  # A resumed run of the demo names its files in the cache.
    memo = _memo_key(source, named, needs, bare_images)
    recalled = recall(memo) if memo else None
    outcome = Outcome(*recalled) if recalled else None
    if outcome and one_split and are_several(outcome.splits):
        raise SeveralSplits(outcome.splits)
    index = current_index(cache_folder("index") / outcome.index_file) if outcome and outcome.index_file else None
    if outcome is None or index is None:
        outcome, index = _open_anew(source, format, named, needs, bare_images, memo, one_split)
    if index is None or (one_split and are_several(outcome.splits)):
        raise SeveralSplits(outcome.splits)
    _warn_of_files([*outcome.warnings, *index.summary.warnings])
    return components.name_of(format or outcome.format), named or FORMATS[outcome.format](), index


def _memo_key(source: Source, named: Reader | None, needs: Collection[str], bare_images: bool) -> str | None:
    """The key of this opening's memo. Remote data has none, nor has a user's reader, which may bypass `storage`."""
    kinds = [type(named)] if named else list(FORMATS.values())
    if storage.is_remote(source.path) or not all(kind.__module__.startswith("lit_mm.") for kind in kinds):
        return None
    choice = vars(named) if named else (list(FORMATS), sorted(needs), bare_images)
    return cache_key(source, kinds, choice, readers_hash())


def _open_anew(
    source: Source,
    format: components.Spec | None,
    named: Reader | None,
    needs: Collection[str],
    bare_images: bool,
    memo: str | None,
    one_split: bool,
) -> tuple[Outcome, Index | None]:
    within_reach = confined(source.path, source.images)
    with recording(*LOOKUPS if memo else ()) as recorded, decoding_as(source.encoding), within_reach:
        if memo:
            source = replace(source)  # The given one has made look-ups already, which the recording would lack.
        _ = source.files  # The index depends on this list, whether or not the reader asks for it.
        name = components.name_of(format) if format else detect(source, needs, bare_images)
        reader = named or FORMATS[name]()
        if source.box_format is not None and not getattr(reader, "takes_box_format", False):
            raise ConfigError(
                f"{source.path}: the format {name} has no boxes, or fixes how they are written. Remove `box_format`."
            )
        files = reader.files(source)
        for file in files if memo and not recorded.saw_remote else ():
            storage.stamp(file)
    of_files, source.splits = source.splits, set()
    index = None if one_split and are_several(of_files) else open_index(reader, source, files)
    splits = of_files if index is None or are_several(of_files) else index.summary.splits
    outcome = Outcome(name, "" if index is None else index.path.name, sorted(splits), list(recorded.warnings))
    if memo and not recorded.saw_remote:
        remember(memo, outcome, recorded)
    return outcome, index


def _warn_of_files(messages: Sequence[str]) -> None:
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:_NAMED]:
        warn(message)
    if len(distinct) > _NAMED:
        warn(f"{len(distinct) - _NAMED:,} more warnings about files are not shown. The last: {distinct[-1]}")


def vouch_for(
    source: Source, index: Index, label: str = "", *, chosen: bool = False, used: Collection[str | None] = ()
) -> None:
    """Raise for records that could not be read or seem misread, and warn of what was left out or not used.

    `chosen` says that the user named the format or the task. `used` are fields that the entry itself reads.
    """
    summary, label = index.summary, label or source.path
    if summary.problems:
        more = f" ({len(summary.problems):,} in all)" * (len(summary.problems) > 1)
        raise DataError(f"{summary.problems[0]} Fix the file; `lit-mm check` lists all such records{more}.")
    if not summary.size:
        split = f" in the split {source.split!r}" if source.split else ""
        split += " that meet all of `where`" * bool(source.only)
        causes = [*remarks(summary), *(f"{note} ({summary.notes[note]:,})." for note in summary.left_out)]
        about = _about_records(source, source.record_files)
        raise DataError(" ".join(filter(None, [f"{source.path} holds no samples{split}.", *causes, about])))
    if source.wants_pairs and "rejected" not in summary.provides:
        raise DataError(f"{source.path} {_NO_PAIRS}")
    for refused, message in doubts(summary, chosen, source.needs):
        if refused:
            raise DataError(message)
        warn(f"{label}: {message}")
    for note, places in summary.left_out.items():
        warn(f"{label}: {note} ({summary.notes[note]:,}). The first: {places[0]}.")
    for remark in remarks(summary):
        warn(f"{label}: {remark}")
    unused = {"fields": unused_fields(summary, used), "files": summary.unused_files}
    if parts := [f"the {kind} {listed(names, kind == 'files')}" for kind, names in unused.items() if names]:
        warn(f"{label}: not used: {'; '.join(parts)}. List them under `ignore` to silence this.")


def remarks(summary: Summary) -> Iterator[str]:
    """What a user should know of the reading, beside what was left out or not used."""
    for note, count in summary.notes.items():
        if note not in summary.left_out:
            yield note + f" ({count:,})" * (count > 1 or "left out" in note) + "."
    if summary.idle_ignores:
        yield f"`ignore` has {', '.join(summary.idle_ignores)}, which matches no field or file."


def doubts(summary: Summary, chosen: bool, needs: Collection[str] | None = ()) -> Iterator[tuple[bool, str]]:
    """Whether each sign of a misreading stops the run, and its message. `needs` is as in `Source`.

    A user who has `chosen` the format or the task has said what the labels are, but not what a tag or field means.
    """
    is_unserved = bool(needs) and set(needs or ()).isdisjoint(summary.provides)
    for sign in sorted(summary.doubts, key=lambda sign: sign not in (passed_over.QUESTION, passed_over.BOX)):
        count, first = summary.doubts[sign]
        is_by_chance = sign in passed_over.BY_MAJORITY and 2 * count <= summary.size
        if is_by_chance or (needs is None and sign in passed_over.OF_LABELS):
            continue
        lacks_label = sign in passed_over.SIGNS and (is_unserved or (bool(needs) and sign == passed_over.NO_LABEL))
        if not chosen or quotes_the_record(sign) or sign in passed_over.SIGNS:
            refused = (lacks_label or not chosen) and count >= REFUSED_SHARE * summary.size
            yield refused, first + f" ({count:,} of {summary.size:,} samples.)" * (summary.size > 1)


def unused_fields(summary: Summary, used: Collection[str | None] = ()) -> dict[str, int]:
    folded = {fold(name) for name in used if name}
    folded |= {name.partition(".")[0] for name in folded}  # `meta.organ` is a use of `meta`.
    return {path: count for path, count in summary.unused_fields.items() if fold(path.rpartition(".")[2]) not in folded}


def listed(counts: Mapping[str, int], with_counts: bool = True) -> str:
    names = [f"{name} ({count:,})" if with_counts and count > 1 else name for name, count in counts.items()]
    more = f" and {len(names) - _NAMED:,} more, which `lit-mm check` lists" * (len(names) > _NAMED)
    return ", ".join(" ".join(name.split())[:200] for name in names[:_NAMED]) + more

"""A JSON list or JSON Lines file in blocks of whole records, which are parsed and packed on all cores.

Where a block ends is guessed without parsing. A block that starts at a record and then parses to its very end has
proved the guess. From the first that does not, `jsonfiles` reads the file: it takes more, and words the errors.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

from lit_mm.sources import storage
from lit_mm.sources.index.assistants import assisted_map, idle_cores
from lit_mm.sources.parsing.jsonfiles import DECODER, values_in
from lit_mm.sources.textfiles import open_text

BLOCK_CHARS = 1 << 18
LARGE_FILE_BYTES = 32 << 20
"""A smaller file is nearly done by the time that another process has started."""
_MOST_READS = 16
"""For one block. A file that cannot be cut so often is not held in memory."""
_LIST_START = re.compile(r'[ \t\n]*\[(?=[ \t\n]*\{[ \t\n]*("\w+"))')
_LINE_END = re.compile("()\n")

Pack = Callable[[Sequence[Any]], Iterable[tuple[int, Any]]]
"""Gives what stands for some values, in order, each with the index of the first value that it stands for."""


class _Block(NamedTuple):
    text: str
    is_list: bool


class _Packed(NamedTuple):
    items: list[tuple[int, Any]]
    """Each with the number of its record or line within the block, from 1."""
    values: int
    length: int
    """In records or lines."""
    unit: str


def packed_values(path: str, pack: Pack) -> Iterator[tuple[str, Any]]:
    """As `jsonfiles.read_values`, with the values passed through `pack`, which may run in another process."""
    assistants = idle_cores() if storage.size(path) >= LARGE_FILE_BYTES else 0
    values = length = 0
    with open_text(path) as file:
        with closing(assisted_map(partial(_packed, pack), _blocks(file), assistants)) as results:
            for block in results:
                if block is None:
                    break
                yield from ((f"{block.unit} {length + number}", item) for number, item in block.items)
                values, length = values + block.values, length + block.length
            else:
                return
        file.seek(0)
        for place, value in islice(values_in(file, path), values, None):
            yield from ((place, item) for _, item in pack([value]))


def _blocks(file: IO[str]) -> Iterator[_Block | None]:
    """None stands for a rest that cannot be cut. A list is cut before an object that starts as its first one does."""
    text, cut = file.read(max(BLOCK_CHARS, 256)), _LINE_END
    if start := _LIST_START.match(text):
        text, cut = text[start.end() :], re.compile(rf"\}}()[ \t\n]*,(?=[ \t\n]*\{{[ \t\n]*{start[1]})")
    while more := file.read(BLOCK_CHARS):
        if found := cut.search(more):
            end = found.end(1)
            yield _Block(f"[{text}{more[:end]}]" if start else text + more[:end], bool(start))
            text = more[found.end() :]
        elif len(text) < _MOST_READS * BLOCK_CHARS:
            text += more
        else:
            yield None
            return
    yield _Block(f"[{text}" if start else text, bool(start))


def _packed(pack: Pack, block: _Block | None) -> _Packed | None:
    if block is None:
        return None
    try:
        if block.is_list:
            values = DECODER.decode(block.text)
            numbers: Sequence[int] = range(1, len(values) + 1)
            length = len(values)
        else:
            lines = [line.strip(" \t") for line in block.text.split("\n")]
            values = [_only_value(line) for line in lines if line]
            numbers, length = [number for number, line in enumerate(lines, 1) if line], len(lines)
    except (ValueError, RecursionError):
        return None
    items = [(numbers[index], item) for index, item in pack(values)]
    return _Packed(items, len(values), length, "record" if block.is_list else "line")


def _only_value(line: str) -> Any:
    value, end = DECODER.raw_decode(line)
    if end < len(line) or type(value) is list:
        raise ValueError("the line holds several records.")
    return value

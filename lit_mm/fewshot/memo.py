"""Small results by key, which the cache keeps from run to run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from lit_mm.runtime.cache import cache_folder, mark_used, replacing, trim_cache
from lit_mm.runtime.seeding import stable_hash

_LIMIT = 1 << 30
_SCHEMA = pa.schema({"key": pa.uint64(), "value": pa.binary()})


def _read(file: Path) -> dict[int, bytes]:
    """A file that is absent or damaged holds nothing."""
    try:
        table = pa.ipc.open_file(pa.py_buffer(file.read_bytes())).read_all()
        table.validate(full=True)
        return dict(zip(table["key"].to_pylist(), table["value"].to_pylist(), strict=True))
    except (OSError, pa.ArrowException, KeyError):
        return {}


@contextmanager
def remembered(*name: str | int) -> Iterator[dict[int, bytes]]:
    """What the block adds is kept even if it is interrupted. A cache that is read-only or full keeps nothing."""
    file = cache_folder("copies") / f"{stable_hash(*name):016x}.arrow"
    known = _read(file)
    mark_used(file)
    before = len(known)
    try:
        yield known
    finally:
        if len(known) > before:
            merged = _read(file) | known  # Another job may have added to it meanwhile.
            table = pa.table([list(merged), list(merged.values())], schema=_SCHEMA)
            with suppress(OSError):
                with replacing(file) as draft, pa.ipc.new_file(str(draft), _SCHEMA) as writer:
                    writer.write_table(table)
                trim_cache(file.parent, table.nbytes, _LIMIT)

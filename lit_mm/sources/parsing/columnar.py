"""Rows of Parquet and Arrow files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from lit_mm.errors import DataError, LitMMError
from lit_mm.sources import storage

SUFFIXES = (".parquet", ".arrow")


@contextmanager
def _opened(path: str) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    import pyarrow.parquet as pq

    try:
        with storage.open_file(path) as file:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1"):
                parquet = pq.ParquetFile(file)
                yield parquet.schema_arrow, parquet.iter_batches(batch_size=256)
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            elif not magic.startswith(b"\xff" * 4):
                raise DataError(f"{path} does not start as a Parquet or Arrow file does.")
            else:
                stream = pa.ipc.open_stream(file)
                yield stream.schema, iter(stream)
    except LitMMError:
        raise
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise DataError(f"{path} is not a readable Parquet or Arrow file: {error}") from None


def schema_of(path: str) -> pa.Schema:
    with _opened(path) as (schema, _):
        return schema


def read_rows(path: str) -> Iterator[tuple[str, Any]]:
    with _opened(path) as (_, batches):
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))

"""The error for a field that would change what is trained on, and cannot be honoured."""

from lit_mm.errors import DataError
from lit_mm.sources.parsing.records import Record


def refusal(record: Record, role: str, cause: str, without_it: str) -> DataError:
    """`cause` follows the field's name, and `without_it` says what ignoring the field leads to."""
    path = record.values.path_of(record.field_for(role))
    return DataError(f"`{path}` {cause}. To {without_it}, set `ignore: [{path}]`.")

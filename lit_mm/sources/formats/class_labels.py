"""The names behind the numbers of Hugging Face's ClassLabel columns, which a file's metadata holds."""

import json
from collections.abc import Mapping
from typing import Any

from lit_mm.sources.parsing.columnar import schema_of
from lit_mm.sources.parsing.records import Record


def features_of(file: str) -> dict[str, object]:
    """Each column's type as `datasets` describes it."""
    try:
        return dict(json.loads((schema_of(file).metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, ValueError, TypeError):
        return {}


def name_classes(record: Record, features: Mapping[str, object]) -> None:
    """Put names for the numbers in the record's plain columns, its categories and its `objects`."""
    of_objects = record.field_for("objects"), record.field_for("categories")
    for column, value in list(record.values.items()):
        if column in features and (column in of_objects or not isinstance(value, dict | list)):
            record.values[column] = _named(value, features[column])


def _named(value: object, feature: Any) -> object:
    while isinstance(feature, list) or (isinstance(feature, dict) and "_type" in feature and "feature" in feature):
        feature = next(iter(feature), None) if isinstance(feature, list) else feature["feature"]
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _named(item, feature.get(key)) for key, item in value.items()}
    if not isinstance(names := feature.get("names"), list):
        return value
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None  # -1 stands for no label.

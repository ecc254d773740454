"""An entry's `where`: which records to keep, by the values of their fields."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from lit_mm.errors import ConfigError, unknown, warn
from lit_mm.samples import Sample
from lit_mm.sources.parsing.records import FIELDS, Record, as_texts
from lit_mm.sources.parsing.tables import plain_name

_MOST_SHOWN = 20
_TRUTHS = {"true": "yes", "false": "no"}


def comparable(value: object) -> str:
    """One text for the spellings of a value: `Chest` and `chest`, 1 and `1.0`, yes and true."""
    text = plain_name("" if value is None else str(value)).casefold()
    if re.fullmatch(r"-?\d+\.\d*0", text):
        return text.rstrip("0").removesuffix(".")
    return _TRUTHS.get(text, text)


def record_of(sample: Sample) -> Record:
    """The sample's fields. Its key serves as an `id`, and its objects' categories as a `label`."""
    categories = sorted({item.category for item in sample.objects})
    labels = dict.fromkeys((*FIELDS["categories"], "class"), categories) if categories else {}
    return Record({"id": sample.key, **labels, **sample.fields})


def values_of(record: Record, name: str) -> set[str]:
    """The field's value, or each item of its list. An empty or missing field gives the empty text."""
    return set(map(comparable, as_texts(record.whole(name)))) or {""}


def _flattened(where: Mapping[str, object], before: str = "") -> Iterator[tuple[str, set[str]]]:
    """On the command line, `where.meta.organ=chest` arrives as mappings inside each other."""
    for name, value in where.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{before}{name}.")
        else:
            yield f"{before}{name}", set(map(comparable, value if isinstance(value, list | tuple) else [value]))


class Conditions:
    """Files of records are filtered before their rows are joined by image. Other formats are filtered by sample."""

    def __init__(self, where: Mapping[str, object]) -> None:
        self.wanted = dict(_flattened(where))
        self.are_for_samples = False
        """Set by a reader whose samples join the fields of several files."""
        self._were_applied = False
        self._fields: set[str] = set()
        self._seen: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def keep_record(self, record: Record) -> bool:
        if self.are_for_samples or not self.wanted:
            return True
        self._were_applied = True
        return self._hold_for(record)

    def _hold_for(self, record: Record) -> bool:
        self._fields.update(map(str, record.values))
        found = {name: values_of(record, name) for name in self.wanted}
        record.chosen_by = frozenset(record.values.read)
        for name in filter(record.has, found):
            self._seen[name].update(found[name])
        return all(found[name] & wanted for name, wanted in self.wanted.items())

    def kept_samples(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """At their end, a field or a value that never occurred is reported."""
        yield from (s for s in samples if not self.wanted or self._were_applied or self._hold_for(record_of(s)))
        for name, wanted in self.wanted.items() if self._fields else ():
            if name in self._fields and name not in self._seen:
                raise ConfigError(f"where: the field {name!r} is empty in every record, or `ignore` hides it.")
            if not (seen := self._seen[name]):
                raise ConfigError(f"where: {unknown('field', name, self._fields)}")
            if absent := sorted(wanted - {"", *seen}):
                common = ", ".join(repr(value[:40]) for value, _ in seen.most_common(_MOST_SHOWN))
                message = f"where: no record has {name} {' or '.join(map(repr, absent))}. Its values: {common}."
                if len(absent) == len(wanted):
                    raise ConfigError(message)
                warn(message)

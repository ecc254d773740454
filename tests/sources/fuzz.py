"""Feed every reader seeded mutations of a good file. Only samples or our own errors may come out.

python -m tests.sources.fuzz [COUNT] [SEED]
"""

import json
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from lit_mm.cli.dump import describe
from lit_mm.errors import LitMMError
from lit_mm.samples import ImageRef
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.headers import measure
from lit_mm.sources.index.build import _Rows
from lit_mm.sources.index.table import unpack
from lit_mm.sources.opening import detect
from lit_mm.sources.source import Source
from lit_mm.sources.storage.local import Recording
from tests.sources.examples import IMAGE, all_examples, encoded

VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**30,
    float("nan"),
    "",
    " ",
    "\0",
    "\ud800",
    "../x",
    "[1",
    [],
    [[]],
    [None],
    [1, "a"],
    {},
    {"a": 1},
    [{}],
    "9" * 5000,
]
BYTES = [
    b"\0",
    b"\xff",
    b'"',
    b",",
    b"\n",
    b"\t",
    b"[" * 3000,
    b"{",
    b"}",
    b"<",
    b"&",
    b"-",
    b"1e999",
    b"nan",
    b"9" * 400,
    "²".encode(),
    b"\xef\xbb\xbf",
    b"*a",
    b"\x1f\x8b",
]


def changed_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = changed_value(value[key], rng)
    return copy


def changed_bytes(data, rng):
    for _ in range(rng.randint(1, 3)):
        words = [found.span() for found in re.finditer(rb"[\w.]+", data)] or [(0, 0)]
        at = rng.randrange(len(data) + 1)
        start, end = rng.choice([(at, at), (at, at + 1), (at, len(data)), rng.choice(words)])
        data = data[:start] + rng.choice([b"", bytes([rng.randrange(256)]), rng.choice(BYTES)]) + data[end:]
    return data


def read(path, format, options):
    source = Source(path, **options)
    source.store = lambda data, name: ImageRef("stored", name)
    reader = FORMATS[format or detect(source)]()
    rows = _Rows(source, {}, Recording({}))
    for batch in rows.batches(reader.read(source, files) if (files := reader.files(source)) else []):
        for row in batch.select(["key", "content", "locations"]).to_pylist():
            json.dumps(describe(measure(unpack(*row.values()))))
    return "refused" if source.problems else "read"


def fuzz(count, seed=0):
    rng, outcomes, crashes = random.Random(seed), Counter(), {}
    with tempfile.TemporaryDirectory() as top:
        examples = all_examples()
        for number in range(count):
            example, folder = examples[number % len(examples)], Path(top) / f"{number % len(examples)}/set"
            if not folder.exists():
                example.write(folder)
            name = rng.choice([name for name, good in example.files.items() if good is not IMAGE] or [*example.files])
            good, saved = example.files[name], (folder / name).read_bytes()
            if isinstance(good, dict | list) and not name.endswith(".parquet") and rng.random() < 0.7:
                data = (
                    encoded(name, changed)
                    if isinstance(changed := changed_value(good, rng), list)
                    else json.dumps(changed).encode()
                )
            else:
                data = changed_bytes(saved, rng)
            (folder / name).write_bytes(data)
            path = folder if Path(name).stem == "a" or rng.random() < 0.5 else folder / name
            signal.alarm(10)
            try:
                outcomes[read(path, rng.choice([example.format, example.format, None]), example.options)] += 1
            except LitMMError:
                outcomes["refused"] += 1
            except Exception as error:
                place = [frame for frame in traceback.extract_tb(error.__traceback__) if "lit_mm" in frame.filename][
                    -1:
                ]
                crashes.setdefault(f"{type(error).__name__} in {place}", (str(error)[:100], name, data[:300]))
            (folder / name).write_bytes(saved)
    signal.alarm(0)
    return outcomes, crashes


def _too_slow(*_):
    raise RuntimeError("no answer in 10 s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)
    tally, found = fuzz(*map(int, sys.argv[1:]))
    print(json.dumps(tally), *(f"{place}: {example}" for place, example in found.items()), sep="\n")
    sys.exit(bool(found))

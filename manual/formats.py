"""docs/reference/formats.md: each example is written to a folder, and `lit-mm dump` reads it."""

import io
import json
import shlex
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from lit_mm.errors import LitMMWarning
from lit_mm.sources.formats import FORMATS
from manual.commands import printed_by
from manual.docstrings import fenced, listed, table

_WIDTH = 100
_LANGUAGES = {".json": "json", ".jsonl": "json", ".xml": "xml", ".yaml": "yaml"}
_INTRODUCTION = """# Formats by example

A *format* is the way in which a dataset's files are laid out. Find the example that looks like your files, and give
their folder as the entry's `path`. Each example shows its files, and then the samples that `lit-mm dump` really reads
from them. `dump` prints one line for each sample; long lines are broken here. All images are 640 × 480.

The *natural task* is the one that an entry gets when it names none; of several, the first that its samples can serve.
[Reading your files](../formats.md) has the other layouts that each format takes, and what is refused."""


def _content(name: str, value: object) -> bytes:
    saved = io.BytesIO()
    if value is None:
        Image.new("RGB", (640, 480), "teal").save(saved, "PNG" if name.endswith(".png") else "JPEG", compress_level=0)
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist([json.loads(value)]), saved)
    elif name.endswith(".tar"):
        with tarfile.open(fileobj=saved, mode="w") as archive:
            for member, inner in value.items():
                header = tarfile.TarInfo(member)
                header.size = len(data := _content(member, inner))
                archive.addfile(header, io.BytesIO(data))
    else:
        return value.encode()
    return saved.getvalue()


def _shown(files: dict[str, object], folder: str) -> Iterator[str]:
    if images := [folder + name for name, value in files.items() if value is None]:
        yield f"The {'images are' if images[1:] else 'image is'} {listed(images)}."
    for name, value in files.items():
        if isinstance(value, dict):
            yield from _shown(value, f"{folder}{name}/")
        elif name.endswith(".parquet"):
            yield f"`{folder}{name}` has this row:\n\n{fenced(value, 'json')}"
        elif value is not None:
            yield f"`{folder}{name}`:\n\n{fenced(value, _LANGUAGES.get(Path(name).suffix, 'text'))}"


def _broken(sample: dict[str, object]) -> str:
    """A line for each field, and for each item of a list that is too long."""
    lines = []
    for name, value in sample.items():
        line = f'"{name}": {json.dumps(value)}'
        if len(line) > _WIDTH and isinstance(value, list):
            line = f'"{name}": [\n   ' + ",\n   ".join(map(json.dumps, value)) + "]"
        lines.append(line)
    return "{" + ",\n ".join(lines) + "}"


def _dumped(name: str, files: dict[str, object], flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "data"
        for file, value in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(_content(file, value))
        with warnings.catch_warnings():
            warnings.simplefilter("error", LitMMWarning)
            printed = printed_by("dump", str(folder), *flags)
            named = printed_by("dump", str(folder), *flags, "--format", name)
    assert printed and printed == named, f"the example of {name} is read as another format"
    lines = printed.replace(f"{folder.parent}/", "").splitlines()
    return "\n".join(_broken(json.loads(line)) for line in lines)


def parts() -> Iterator[str]:
    examples = yaml.safe_load(Path(__file__).with_name("formats.yaml").read_text(encoding="utf-8"))
    assert examples.keys() == FORMATS.keys(), "each format needs an example in manual/formats.yaml"
    yield _INTRODUCTION
    tasks = {name: [reader.task] if isinstance(reader.task, str) else reader.task for name, reader in FORMATS.items()}
    rows = ([f"[`{name}`](#{name})", example["reads"], listed(tasks[name])] for name, example in examples.items())
    yield table(("format", "reads", "natural task"), rows)
    for name, example in examples.items():
        flags = example.get("flags", [])
        yield f"## {name}"
        yield from _shown(example["files"], "data/")
        yield f"`{shlex.join(['lit-mm', 'dump', 'data', *flags])}` prints:"
        yield fenced(_dumped(name, example["files"], flags), "json")

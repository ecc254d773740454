"""Every field and file is used, named as unused, or refused: in each format, and wherever it stands."""

import copy
import json
import re
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from lit_mm.errors import LitMMError
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import IMAGE, all_examples

pytestmark = pytest.mark.usefixtures("own_cache")
EXAMPLES = all_examples()
NEW = "zz_unknown"
NEW_VALUES = ["some text", 7, [1, 2], {"inner": True}, [{"inner": "x"}]]
NEW_FILES = {
    "zz_unknown.ann": "a.png 3 4\n",
    "zz_unknown.json": {"shots": [{"where": [1, 2, 3, 4]}]},
    "zz_unknown.xml": "<regions><region/></regions>",
    "zz_unknown/a.mat": b"\0\1",
    "zz_unknown.csv": "frame,speed\n1,2\n",
    "zz_unknown.jsonl": [{"prompt": "Red?", "output": "A model's guess."}],
    "zz_unknown.yaml": "frames: 3\n",
}


def read(example, folder, **options):
    """The format, the samples without their place on disk or their spare fields, and all that the user is told."""
    source = Source(example.write(folder), **example.options, **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        format, _, index = open_source(source)
        vouch_for(source, index, "entry")
    samples = [re.sub(r"(path=')[^']*/(\w+\.images)?", r"\1", repr(replace(sample, fields={}))) for sample in index]
    return format, samples, " ".join(str(warning.message) for warning in told)


def with_field_in_json(value, new):
    """Copies of `value`, each with the field in one of its objects."""
    if isinstance(value, dict):
        yield {**value, NEW: new}
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for changed in with_field_in_json(value[key], new):
            whole = copy.copy(value)
            whole[key] = changed
            yield whole


def with_field_in_xml(text):
    for number in range(len(list(ElementTree.fromstring(text.encode()).iter()))):
        for as_child in (True, False):
            root = ElementTree.fromstring(text.encode())
            element = list(root.iter())[number]
            if as_child:
                ElementTree.SubElement(element, NEW).text = "some text"
            else:
                element.set(NEW, "7")
            yield ElementTree.tostring(root, "unicode")


def with_column(name, text):
    delimiter, rows = "," if name.endswith(".csv") else "\t", text.splitlines()
    header = next((number for number, row in enumerate(rows) if delimiter in row), None)
    if header is not None and not re.search(r"\d|\.png", rows[header].split(delimiter)[0]):
        cells = [*[""] * header, delimiter + NEW, *[delimiter + "7"] * (len(rows) - header - 1)]
        yield "".join(f"{row}{cell}\n" for row, cell in zip(rows, cells, strict=True))


def with_unknown_field(example):
    for name, content in example.files.items():
        if isinstance(content, dict | list):
            versions = [version for new in NEW_VALUES for version in with_field_in_json(content, new)]
        elif name.endswith(".xml"):
            versions = with_field_in_xml(content)
        elif name.endswith((".csv", ".tsv")):
            versions = with_column(name, content)
        else:
            versions = [f"{content}{NEW}: 7\n"] if name.endswith(".yaml") else []
        for version in versions:
            if not name.endswith(".parquet") or NEW in json.dumps(version[0], default=str):  # Its first row types it.
                yield replace(example, files={**example.files, name: version})


def test_every_format_has_an_example():
    assert {example.format for example in EXAMPLES} | {"fields"} == set(FORMATS)  # Only a task chooses `fields`.


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_an_unknown_field_at_any_depth_is_named_and_changes_no_sample(example, tmp_path):
    format, samples, _ = read(example, tmp_path / "plain")
    assert format == example.format and samples
    for number, changed in enumerate(with_unknown_field(example)):
        try:
            found = read(changed, tmp_path / str(number))
        except LitMMError as error:
            assert NEW in str(error) or example.json_is_label, changed.files
            continue
        if example.json_is_label and NEW in "".join(found[1]):
            continue
        assert found[:2] == (format, samples) and NEW in found[2], changed.files
        if number % 7 == 0:
            assert NEW not in read(changed, tmp_path / str(number), ignore=[NEW])[2]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_an_unknown_file_is_named_and_changes_no_sample(example, tmp_path):
    format, samples, _ = read(example, tmp_path / "plain")
    image = next((name for name, content in example.files.items() if content is IMAGE), "a.png")
    named_after_image = {re.sub(r"\.\w+$", f".{NEW}", image): "1 2 3 4\n"}
    for number, (name, content) in enumerate({**NEW_FILES, **named_after_image}.items()):
        changed = replace(example, files={**example.files, name: content})
        try:
            found = read(changed, tmp_path / str(number))
        except LitMMError as error:
            assert name in str(error)
        else:
            assert found[:2] == (format, samples) and name in found[2]
        silenced = read(changed, tmp_path / str(number), ignore=[name])
        assert silenced[:2] == (format, samples) and NEW not in silenced[2]

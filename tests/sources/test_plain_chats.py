"""The short way to read plain chat records must give the index that the general way gives."""

import ast
import gzip
import json
import os
import random
import re
import warnings
from dataclasses import replace
from unittest import mock

import pyarrow as pa
import pytest

from lit_mm.errors import DataError
from lit_mm.migrations import EarlierKeys
from lit_mm.sources.formats.chats.plain import plain_chat
from lit_mm.sources.formats.llava import Llava
from lit_mm.sources.images import ImageFinder
from lit_mm.sources.index.build import open_index
from lit_mm.sources.index.table import SCHEMA
from lit_mm.sources.source import Source
from tests.support import ROOT, chat

ROUNDS = 16
TEXTS = [
    *("", " ", "B", "(A)", "a < b, 3<4 <", "<image>", "<image><image>", "<video>", "<image1>", "<image></image>"),
    *("<bbox>", "<source>", "<model>", "<|vision_start|>", "[IMG]", "![a](a.png)", "<img>a.png</img>", "[1, 2]"),
    *("<think>hm</think>", 'é e\u0301 猫 😀 \x7f \x00 \u2028 "\\', "\ud83d", '"}, {"id": 1', ":[]", None, 7, ["parts"]),
]
IDS = [0, 1, 1, "1", " 1 ", "", " ", None, 1.0, 2.5, True, 10**30, "é", "\ud83d", [1]]
IMAGES = [
    *("a.png", "A.PNG", "a.jpg", "sub/b.png", "./sub//b.png", "sub\\b.png", "images/a.png", "sub/../a.png", " a.png"),
    *("gone.png", "gone/c.png", "/gone/a.png", "file://a.png", "a", "é.png", "data:image/png;base64,AAAA", "", None),
    *(3, ["a.png"], ["a.png", "a.png"], [], [""], [None], {"path": "a.png"}),
]
NAMES = "source", "model", "Model", "", "ID", "uid", "path", "label", "system", "split", "A", "B", "photo", "video"
VALUES = ["", None, 0, 1e-7, float("nan"), False, "false", "val", "é", "a.png", '["x", "y"]', ["x", "y"], {"a": 1}, []]
SPEAKERS = "human", "gpt", "user", "assistant", "system", "Human", "tool", "nobody", None, ["gpt"]
OPTIONS = [
    *[{}] * 4,
    {"split": "val"},
    {"columns": {"id": "source"}},
    *({"ignore": names} for names in (["model", "idle"], ["id"], ["image"], ["conversations.from"], ["value", "s*"])),
]


class General(Llava):
    """Takes no record for a plain one."""

    def read(self, source, files):
        with mock.patch("lit_mm.sources.formats.llava.plain_chat", return_value=None):
            yield from super().read(source, files)


def record(rng, oddness):
    def usually(usual, odd):
        return rng.choice(odd) if rng.random() < oddness else usual

    who, what = usually(("from", "value"), [("role", "content"), ("role", "value"), ("from", "text")])
    turns = [
        {who: ("human", "gpt")[n % 2], what: f"text {rng.randrange(9)}"} for n in range(usually(4, [0, 1, 2, 2, 3]))
    ]
    if turns:
        rng.choice(turns[:-1] or turns)[who] = usually("human", SPEAKERS)
        turns[0][what] = usually("<image>\nWhat?", TEXTS)
        turns[-1][what] = usually(rng.choice(["Yes.", "B"]), TEXTS)
        turns[-1] = usually(turns[-1], [dict(reversed(turns[-1].items())), {**turns[-1], "weight": 0}, "text", {}])
    values = {
        usually("id", ["uid", "Id", "model"]): usually(rng.randrange(1000), IDS),
        usually("image", ["images", "Image", "photo", "model"]): usually(rng.choice(IMAGES[:4]), IMAGES),
        usually("conversations", ["messages", "texts"]): turns,
    }
    for _ in range(rng.randrange(3)):
        values[usually(rng.choice(NAMES[:2]), NAMES)] = usually("web", VALUES)
    return usually(values, [dict(reversed(values.items()))] * 20 + [7, None, {"data": [values, values]}])


def saved(rng, records):
    """As a list or as lines, in one of the ways in which files come, some of them broken."""
    indent, escaped = rng.choice([None, None, 2]), rng.random() < 0.5
    items = [json.dumps(item, indent=indent, ensure_ascii=escaped) for item in records]
    is_list = rng.random() < 0.5
    items[rng.randrange(len(items))] += rng.choice([""] * 12 + ["\n", "\n \n", ",", "\ufeff", "}", "\n[{}]"])
    text = "[" + ",\n".join(items) + rng.choice(["]", "]\n", ",]"]) if is_list else "\n".join(items) + "\n"
    text = rng.choice([text] * 9 + [text[:-9], text + "\x1a", text + text, text.replace("\\n", "\n")])
    encoding = rng.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16", "cp1252"])
    data = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding, "replace")
    return gzip.compress(data) if rng.random() < 0.1 else data


def outcome(reader, path, **options):
    """As lines of text: all that an index holds, or the error; and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            index = open_index(reader, Source(path, **options))
        except DataError as error:
            return [str(error)]
    rows = pa.table({name: index.column(name) for name in SCHEMA.names}).to_pylist()
    # Each index has its own store of the images that were inside records.
    rows = [{**row, "path_hash": 0} if index.path.stem in row["locations"] else row for row in rows]
    summary = replace(
        index.summary, archives={}, image_roots=[r for r in index.summary.image_roots if os.path.isdir(r)]
    )
    found = *rows, *vars(summary).items(), *(str(warning.message) for warning in caught)
    return [ascii(item).replace(index.path.stem, "") for item in found]


@pytest.fixture
def path(tmp_path):
    for name in ("images/a.png", "images/sub/b.png", "sub/é.png"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    return tmp_path / "set/val.json"


@pytest.mark.slow
def test_the_short_way_gives_the_same_index_errors_and_warnings(path):
    rng, plain, total = random.Random(0), 0, 0
    for _ in range(ROUNDS):
        records = [record(rng, rng.choice([0.03, 0.2])) for _ in range(40)]
        path.write_bytes(saved(rng, records))
        options = rng.choice(OPTIONS)
        assert outcome(Llava(), path, **options) == outcome(General(), path, **options)
        plain += sum(plain_chat(Source(path), str(path), item) is not None for item in records)
        total += len(records)
    assert 0.4 < plain / total < 0.9


@pytest.mark.slow
def test_no_field_that_a_reader_names_is_taken_for_one_that_nothing_reads(path):
    chats = ROOT / "lit_mm/sources/formats/chats"
    files = [*chats.glob("*.py"), chats.parent / "llava.py", chats.parent.parent / "parsing/records.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    names = {node.value for node in nodes if isinstance(node, ast.Constant) and re.fullmatch(r"\w+", str(node.value))}
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "B"}]
    records = [
        {"id": f"{name}{length}", "image": "a.png", "conversations": turns[:length], name: value}
        for name in sorted(map(str, names))
        for length, value in ((1, "x"), (2, "undesirable"))
    ]
    path.write_text(json.dumps(records))
    assert outcome(Llava(), path) == outcome(General(), path)


def test_keys_and_fingerprint_are_those_that_earlier_checkpoints_hold(path):
    """The expected values were made by release 0.1.0."""
    turns = [{"from": "human", "value": "<image>\nWhat is e\u0301\x7f?"}, {"from": "gpt", "value": '猫 "😀"'}]
    records = [{"id": 7, "image": "a.png", "conversations": turns[:length], "score": 1e-7} for length in (1, 2, 2)]
    path.write_text(json.dumps([*records, {"image": "sub/b.png", "conversations": turns}, {"messages": turns[1:]}]))
    index = open_index(Llava(), Source(path))
    assert [sample.key for sample in index] == [
        "7#322a8aca81172897",
        "7#a4b2b71918290148",
        "7#a4b2b71918290148-2",
        "sub/b.png#736ec8b3f00142d5",
        "#8e726c8c6e3e03cd",
    ]
    assert index.summary.fingerprint == "5b8ab05e09e78b0df13153228d6546ba"


def test_the_earlier_key_of_a_record_that_is_left_out_does_not_name_the_plain_one_after_it(path):
    path.write_text(json.dumps([chat("q", "bad")]))
    key = open_index(Llava(), Source(path)).key(0)
    path.write_text(json.dumps([chat("q", "bad", label=False), chat("q", "good")]))
    earlier = EarlierKeys(open_index(Llava(), Source(path)), lambda: Source(path), "llava")
    assert earlier.today(key, "a", None) == key


def test_finding_by_remembered_folders_agrees_with_the_full_search(path):
    roots = tuple(str(path.parent / folder) for folder in ("sub", "", "images"))
    finder = ImageFinder()
    for name in [name for name in IMAGES if isinstance(name, str) and name.strip()] * 2:
        missing, image = finder.missing, finder.find(name, roots)
        assert ImageFinder().look(image.name, roots) == (image.path if finder.missing == missing else None)
    assert finder.found > finder.missing > 0

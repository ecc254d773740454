"""Packing records in bulk, on any number of processes, must give the index that reading each as a `Sample` gives."""

import ast
import gzip
import json
import os
import random
import re
import time
import warnings
from dataclasses import replace

import pyarrow as pa
import pytest

from lit_mm.errors import DataError
from lit_mm.sources.formats.chats.plain import pack_plain_chats
from lit_mm.sources.formats.llava import Llava
from lit_mm.sources.images import ImageFinder
from lit_mm.sources.index import assistants, blocks
from lit_mm.sources.index.build import open_index
from lit_mm.sources.index.packed import PackedChats
from lit_mm.sources.index.table import SCHEMA
from lit_mm.sources.source import Source
from tests.support import ROOT, python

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


class OneByOne(Llava):
    def read(self, source, files):
        return super().read(source, files)


def record(rng, oddness):
    def usually(usual, odd):
        return rng.choice(odd) if rng.random() < oddness else usual

    who, what = usually(("from", "value"), [("role", "content"), ("role", "value"), ("from", "text")])
    turns = [
        {who: ("human", "gpt")[n % 2], what: f"text {rng.randrange(9)}"} for n in range(usually(4, [0, 1, 2, 2, 3]))
    ]
    if turns:
        rng.choice(turns)[who] = usually("human", SPEAKERS)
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
def path(tmp_path, monkeypatch):
    for name in ("images/a.png", "images/sub/b.png", "sub/é.png"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 700)
    return tmp_path / "set/val.json"


@pytest.fixture
def patient(monkeypatch):
    """Waits for each result of an assistant, where the builder would go on without it. Lists those that came."""
    came = []

    def is_done(job):
        deadline = time.monotonic() + 60
        while not job.result.exists():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        came.append(job.result)
        return True

    monkeypatch.setattr(assistants._Given, "is_done", is_done)
    return came


@pytest.mark.slow
def test_bulk_packing_gives_the_index_errors_and_warnings_of_reading_one_by_one(path):
    rng, packed, total = random.Random(0), 0, 0
    for _ in range(ROUNDS):
        records = [record(rng, rng.choice([0.03, 0.2])) for _ in range(40)]
        path.write_bytes(saved(rng, records))
        options = rng.choice(OPTIONS)
        assert outcome(Llava(), path, **options) == outcome(OneByOne(), path, **options)
        packed += sum(len(run.rows) for _, run in pack_plain_chats((), records) if isinstance(run, PackedChats))
        total += len(records)
    assert 0.4 < packed / total < 0.9


@pytest.mark.slow
def test_no_field_that_a_reader_names_is_taken_for_one_that_nothing_reads(path):
    chats = ROOT / "lit_mm/sources/formats/chats"
    files = [*chats.glob("*.py"), chats.parent / "llava.py", chats.parent.parent / "records.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    names = {node.value for node in nodes if isinstance(node, ast.Constant) and re.fullmatch(r"\w+", str(node.value))}
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "B"}]
    records = [
        {"id": f"{name}{length}", "image": "a.png", "conversations": turns[:length], name: value}
        for name in sorted(map(str, names))
        for length, value in ((1, "x"), (2, "undesirable"))
    ]
    path.write_text(json.dumps(records))
    assert outcome(Llava(), path) == outcome(OneByOne(), path)


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [True, False])
def test_two_processes_build_the_index_that_one_builds(path, monkeypatch, patient, as_list):
    rng = random.Random(as_list)
    items = [
        json.dumps({"id": 0, **values} if isinstance(values := record(rng, 0.05), dict) else values) for _ in range(400)
    ]
    path.write_text(f"[{','.join(items)},]" if as_list else "\n".join(items) + ",\n")  # The last block does not parse.
    monkeypatch.setattr(blocks, "idle_cores", lambda: 1)
    alone = outcome(OneByOne(), path)
    assert outcome(Llava(), path) == alone and not patient  # The file is small.
    monkeypatch.setattr(blocks, "LARGE_FILE_BYTES", 0)
    os.utime(path, (0, 0))
    assert outcome(Llava(), path) == alone and len(set(patient)) > 20


@pytest.mark.slow
def test_assistants_work_for_a_daemon_in_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, time\n"
        "from lit_mm.sources.index.assistants import assisted_map\n"
        "def names():\n"
        "    for _ in range(3000):\n"
        "        time.sleep(0.01)\n"
        "        yield '__import__(\"os\").getpid()'\n"
        "def work():\n"
        "    print(any(pid != os.getpid() for pid in assisted_map(eval, names(), 1)), flush=True)\n"
        "print('started', flush=True)\n"
        "daemon = multiprocessing.get_context('fork').Process(target=work, daemon=True)\n"
        "daemon.start()\n"
        "daemon.join()\n"
    )
    assert python(tmp_path / "script.py").stdout.split() == ["started", "True"]


@pytest.mark.parametrize("interpreter", ["/bin/false", "/absent"])
def test_the_caller_does_the_work_of_an_assistant_that_fails(monkeypatch, interpreter):
    monkeypatch.setattr("sys.executable", interpreter)
    assert list(assistants.assisted_map(abs, range(0, -50, -1), 2)) == list(range(50))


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


def test_finding_by_remembered_folders_agrees_with_the_full_search(path):
    roots = tuple(str(path.parent / folder) for folder in ("sub", "", "images"))
    finder = ImageFinder()
    for name in [name for name in IMAGES if isinstance(name, str) and name.strip()] * 2:
        missing, image = finder.missing, finder.find(name, roots)
        assert ImageFinder().look(image.name, roots) == (image.path if finder.missing == missing else None)
    assert finder.found > finder.missing > 0

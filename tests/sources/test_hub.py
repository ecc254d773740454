"""The Hub's own client, against a server on loopback that answers as the Hub does."""

import hashlib
import io
import json
import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.sources.loopback import serving
from tests.support import ROOT, picture, python

pytestmark = pytest.mark.slow

CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/first-*
  - split: validation
    path: [en/second-0.parquet]
- config_name: "2024"
  data_dir: loose
  data_files: "*.jsonl"
  field: rows
- config_name: zipped
  data_files: more.jsonl
---
Pets.
"""
PETS = "hf://datasets/owner/pets"
ONLY_LOOPBACK = """
import os, sys
def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            os._exit(99)
sys.addaudithook(refuse_other_hosts)
"""


class Hub:
    def __init__(self, folder):
        self.folder, self.downloads, self.commits, self.revisions = folder, [], {}, {}
        self.image = picture(folder / "a.png").read_bytes()
        self.running = ExitStack()
        self.url = self.running.enter_context(serving(self.answer))

    def rows(self, *captions):
        rows = [{"image": {"bytes": self.image, "path": None}, "caption": caption} for caption in captions]
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()

    def push(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}

    def answer(self, method, path):
        def missing(what):
            return 404, b"{}", {"X-Error-Code": f"{what}NotFound"}

        asked = re.fullmatch(r"(?:/api)?/datasets/owner/pets(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not asked:
            return missing("Repo")
        kind, revision, name = asked.groups()
        if (commit := self.revisions.get(revision or "main")) is None:
            return missing("Revision")
        files = self.commits[commit]
        oid = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": oid[file]} for file in files]
            return 200, json.dumps([item for item in tree if item["path"].startswith(name)]).encode(), {}
        if kind != "resolve":
            return 200, json.dumps({"id": "owner/pets", "sha": commit}).encode(), {}
        if name not in files:
            return missing("Entry")
        self.downloads += [name] * (method == "GET")
        return 200, files[name], {"ETag": f'"{oid[name]}"', "X-Repo-Commit": commit}

    def run(self, *arguments, code="from lit_mm.cli import main; main()", **settings):
        env = {name: value for name, value in os.environ.items() if not re.match(r"HF_|.*_proxy$", name, re.I)}
        env |= {"PYTHONPATH": str(ROOT), "LIT_MM_CACHE": f"{self.folder}/cache", "HF_HOME": f"{self.folder}/hf"}
        env |= {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **settings}
        return python("-c", ONLY_LOOPBACK + code, *arguments, env=env, cwd=self.folder, check=False)

    def captions(self, *arguments, warning="", **settings):
        done = self.run("dump", *arguments, **settings)
        assert done.returncode == 0 and warning in done.stderr, done.stderr
        samples = list(map(json.loads, done.stdout.splitlines()))
        assert all(sample["images"][0]["width"] == 40 for sample in samples)
        return [sample["captions"][0] for sample in samples]

    def refusal(self, *arguments, **settings):
        done = self.run("dump", *arguments, **settings)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
        return done.stderr


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    with zipfile.ZipFile(images := io.BytesIO(), "w") as archive:
        archive.writestr("b.png", hub.image)
    hub.files = {
        "README.md": CARD.encode(),
        "en/first-0.parquet": hub.rows("one"),
        "en/first-1.parquet": hub.rows("two"),
        "en/second-0.parquet": hub.rows("three"),
        "en/train-old.parquet": hub.rows("not in the card"),
        "loose/rows.jsonl": b'{"image": "images/a.png", "caption": "loose"}\n',
        "loose/images/a.png": hub.image,
        "more.jsonl": b'{"image": "b.png", "caption": "zipped"}\n',
        "pictures.zip": images.getvalue(),
    }
    hub.push(hub.files)
    with hub.running:
        yield hub


def test_the_card_decides_the_files_and_ranks_fetch_them_once(hub):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda _: hub.captions(PETS, "--config", "en", "--split", "train"), range(2)))
    assert found == [["one", "two"]] * 2
    assert sorted(hub.downloads) == ["README.md", "en/first-0.parquet", "en/first-1.parquet"]
    assert hub.captions("owner/pets", "--config", "en", "--split", "val") == ["three"]
    assert hub.captions(PETS, "--config", "en") == ["one", "two", "three"]


def test_a_train_entry_takes_the_cards_splits_apart(hub):
    opened = f"open_datasets({{'train': {{'e': Entry('{PETS}', config='en', overlap='keep')}}}}, ['val'])"
    imports = "from lit_mm.pipeline.splitting import Entry, open_datasets"
    done = hub.run(code=f"{imports}; print([[s.captions[0] for s in d['e'].index] for d in {opened}.values() if d])")
    assert done.stdout.strip() == "[['one', 'two'], ['three']]", done.stderr


def test_the_images_that_records_name_come_too(hub):
    assert hub.captions(PETS, "--config", "2024", warning="the settings field") == ["loose"]
    assert hub.captions(PETS, "--config", "zipped", "--images", f"{PETS}/pictures.zip") == ["zipped"]


@pytest.mark.parametrize("mark", ["config_name: second\n  default: true", "config_name: default"])
def test_the_default_config_is_the_one_that_datasets_takes(hub, mark):
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = f"---\nconfigs:\n- config_name: first\n  data_files: a.parquet\n- {mark}\n  data_files: b.parquet\n---\n"
    hub.push({"README.md": card.encode(), "a.parquet": hub.rows("a.parquet"), "b.parquet": hub.rows("b.parquet")})
    configs = MetadataConfigs.from_dataset_card_data(DatasetCard(card).data)
    assert hub.captions(PETS) == [configs[configs.get_default_config_name()]["data_files"]] == ["b.parquet"]


def test_a_record_cannot_name_a_local_file_unless_images_holds_it(hub):
    private = picture(hub.folder / "private/mine.png")
    hub.push({"data.jsonl": json.dumps({"image": str(private), "caption": "mine"}).encode()})
    assert "mine.png is a local file outside the dataset" in hub.refusal(PETS)
    assert hub.captions(PETS, "--images", private.parent) == ["mine"]


def test_the_pdfs_of_a_dataset_are_fetched_too(hub):
    Image.new("RGB", (40, 30)).save(pdf := io.BytesIO(), "PDF")
    hub.push({"bills/a.pdf": pdf.getvalue(), "data.jsonl": b'{"image": "bills/a.pdf", "caption": "A bill."}'})
    done = hub.run("dump", PETS)
    assert "A bill." in done.stdout and sorted(hub.downloads) == ["bills/a.pdf", "data.jsonl"], done.stderr


def test_a_split_of_pdfs_gets_none_of_another_split(hub):
    Image.new("RGB", (40, 30)).save(pdf := io.BytesIO(), "PDF")
    splits = b"[{split: train, path: 'old/**'}, {split: test, path: 'new/**'}]"
    card = b"---\nconfigs: [{config_name: default, data_files: %s}]\n---\n" % splits
    names = [f"{part}/{kind}/a.pdf" for part in ("old", "new") for kind in ("bills", "letters")]
    hub.push({"README.md": card, **dict.fromkeys(names, pdf.getvalue())})
    done = hub.run("dump", PETS, "--split", "train")
    assert len(done.stdout.splitlines()) == 2 and "/new/" not in done.stdout, done.stderr


def test_what_is_not_there_is_refused_with_what_is(hub):
    assert "`config` to one of: en, 2024, zipped" in hub.refusal(PETS)
    assert "Did you mean 'zipped'" in hub.refusal(PETS, "--config", "ziped")
    assert "It has: train, validation" in hub.refusal(PETS, "--config", "en", "--split", "test")
    assert "no revision 'v9'" in hub.refusal(f"{PETS}@v9")
    assert "no dataset owner/other" in hub.refusal("hf://datasets/owner/other")
    assert "hf://datasets/OWNER/NAME" in hub.refusal("owner/pets")
    assert hub.downloads == ["README.md"]


def test_a_revision_stays_as_main_moves_and_the_cache_serves_offline(hub):
    first = {"data/train-0.parquet": hub.rows("old"), "data/test-0.parquet": hub.rows("test")}
    hub.push(first)
    hub.push(first, "v1")
    assert hub.captions(PETS, "--split", "train") == ["old"] and hub.downloads == ["data/train-0.parquet"]
    hub.push({**first, "data/train-0.parquet": hub.rows("new")})
    assert hub.captions(PETS, "--split", "train") == ["new"]
    assert hub.captions(f"{PETS}@v1", "--split", "train") == ["old"]
    assert re.search(r"links to owner/pets at \w+ +outdated: a newer commit", hub.run("cache", "prune").stdout)
    hub.running.close()
    assert hub.captions(PETS, "--split", "train", warning="in the cache is used") == ["new"]
    assert hub.captions(PETS, "--split", "train", HF_HUB_OFFLINE="1") == ["new"]
    assert "cannot fetch" in hub.refusal(PETS, "--split", "test", HF_HUB_OFFLINE="1")


def test_the_url_of_one_file_reads_through_fsspec(hub):
    assert hub.captions(f"{PETS}/en/train-old.parquet") == ["not in the card"]


def test_an_entry_trains_from_the_command_line_and_its_checkpoint_keeps_the_id(hub):
    import torch

    entry = [f"+data.train.x.{pair}" for pair in ("path=owner/pets", "config=en", "split=train")]
    quick = ["trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0", "run_dir=run"]
    done = hub.run("train", "data=custom", *entry, *quick)
    assert done.returncode == 0, done.stderr[-2000:]
    checkpoint = torch.load(next(hub.folder.rglob("last.ckpt")), weights_only=True)
    assert checkpoint["datamodule_hyper_parameters"]["train"]["x"]["path"] == PETS

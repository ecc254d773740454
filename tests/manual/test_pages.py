"""Each page's blocks run in order, in a folder that has the data they name. CONTRIBUTING.md has the rules."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from lit_mm.families import registry
from tests.families.zoo.released import llava
from tests.manual import shell
from tests.manual.home import write_home, write_stand_ins
from tests.manual.pages import NOT_RUN, PAGES, blocks_of, broken_links, name_of
from tests.support import ROOT, batches, dump, module, picture

RECORDS = ("json", "jsonl", "csv")
WRITTEN = [page for page in PAGES if page.parent.name != "reference"]
"""The others are generated, by running what they show: see test_reference.py."""


@pytest.fixture(scope="session")
def furnished(tmp_path_factory, demo, smol_processor):
    folder = tmp_path_factory.mktemp("manual")
    write_home(folder / "home", demo)
    write_stand_ins(folder / "models")
    for owner in (folder / "models").iterdir():
        (folder / "home" / owner.name).symlink_to(owner)
    return folder / "home"


@pytest.fixture
def home(furnished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "home", symlinks=True))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    with mock.patch.dict(os.environ):
        yield
    for file in Path.cwd().glob("*.py"):
        sys.modules.pop(file.stem, None)


def save(path, text):
    """With a picture for each image that a data file names and the folder lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    names = re.findall(r"[\w/-]+\.(?:jpg|png)\b", text) if path.suffix[1:] in RECORDS else []
    for number, name in enumerate(names):
        if not any((folder / name).exists() for folder in (path.parent, path.parent / "images")):
            picture(path.parent / name, (640, 480), number)


def check_python(text):
    """It parses, and what it imports from us is there."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_mm"):
            exec(ast.unparse(node), {})


def follow(block, later, variables):
    """Do with one block what a reader would. `later` is the text of the page's further blocks."""
    if block.file:
        assert f"`{block.file}`" in block.before, "plain Markdown shows no title, so name the file in the text above"
        assert Path(block.file).stem in later, "no later block uses this file"
        save(Path(block.file), block.text)
    if block.language == "sh":
        for line in block.commands():
            if not shell.is_checked_set_up(line):
                assert block.is_marked_not_run, f"make it `bash`, or start the paragraph above with {NOT_RUN}"
                shell.check(line)
    elif block.is_marked_not_run:
        assert block.language == "python", "a command that is not run stands in an `sh` block"
        check_python(block.text)
    elif block.file:
        assert block.language != "bash", "a saved script is not run, so it stands in an `sh` block"
    elif block.language == "bash":
        for line in block.commands():
            print("$", line, file=sys.stderr)
            shell.run(line)
    elif block.language == "python":
        exec(compile(block.text, f"the block at line {block.line}", "exec"), variables)
    elif block.language == "yaml":
        assert batches(module(train={"e": yaml.safe_load(block.text)}), 1)[0].keys
    elif block.language in RECORDS:
        save(file := Path(f"block_{block.line}/records.{block.language}"), block.text)
        assert dump(file)
    else:
        assert block.language == "text", f"the test does not know blocks of the language {block.language!r}"
        assert not re.match(r"(lit-mm|python|torchrun|make) ", block.text), "`text` is for output, not commands"


def follow_page(text):
    blocks, variables = blocks_of(text), {"__name__": "__main__"}
    for number, block in enumerate(blocks):
        print(f"The block at line {block.line}", file=sys.stderr)
        follow(block, "".join(later.text for later in blocks[number + 1 :]), variables)
    assert not list(Path("runs").rglob("error.txt")), "a job of a sweep failed"


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("page", [page for page in WRITTEN if re.search("```|~~~", page.read_text())], ids=name_of)
def test_the_pages_commands_and_code_run(page, home):
    follow_page(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_pages_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


@pytest.mark.parametrize(
    "text",
    [
        "```console\nls\n```",
        "```text\nlit-mm dump data/captions.csv\n```",
        "```bash\nlit-mm dump data/none.csv\n```",
        "```bash\nlit-mm dump data/captions.csv # exits with 1\n```",
        "```sh\nlit-mm train model=llava\n```",
        "```sh\nmake nothing\n```",
        "```sh\ncd data && lit-mm nothing\n```",
        "> ```bash\n> lit-mm nothing\n> ```",
        "~~~bash\nlit-mm nothing\n~~~",
        'Save `a.sh`:\n```bash title="a.sh"\nlit-mm nothing\n```\n```bash\ncat a.sh\n```',
        '```sh\npip install ".[nothing]"\n```',
        "```sh\npython -m benchmarks DATA nothing\n```",
        '```json\n{"colour": "red"}\n```',
        'Save `a.py`:\n```python title="a.py"\n1\n```',
        f"{NOT_RUN} a GPU.*\n```sh\nlit-mm train model=llava +model.lora_rang=4\n```",
        f"{NOT_RUN} a GPU.*\n```sh\nlit-mm train -m model=llava data.batch_size=1,0\n```",
        f"{NOT_RUN} a GPU.*\n```sh\nlit-mm train data=custom +data.train.a.path=a +data.train.a.hold=1\n```",
        f"{NOT_RUN} the Hub.*\n```sh\nlit-mm verify OWNER/NAME --wait\n```",
        f"{NOT_RUN} a GPU.*\n```python\nfrom lit_mm import Nothing\n```",
    ],
)
def test_a_wrong_block_fails(text, home):
    with pytest.raises((AssertionError, ImportError, SystemExit)):
        follow_page(text)


def test_the_sites_navigation_lists_every_page():
    listed = re.findall(r"([\w/-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(name_of(page) for page in PAGES if page.is_relative_to(ROOT / "docs"))


def test_a_link_to_no_file_or_no_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# The `a.b` key\n[x](#the-ab-key) [x](a.md#key) [x](b.md) `[x](c.md)`")
    assert broken_links(page) == ["a.md#key", "b.md"]


def test_the_manuals_own_family_is_chosen_by_its_model_type(home):
    (code,) = {block.text for page in PAGES for block in blocks_of(page.read_text()) if '("my_model",)' in block.text}
    exec(code, {})
    processor, config = llava()
    config.model_type = "my_model"
    (batch,) = batches(module(train={"e": "data/captions.csv"}, processor=processor, model_config=config), 1)
    assert batch.images.shape == (4, 3, 336, 336) and int((batch.input_ids == config.image_token_id).sum()) == 4 * 576

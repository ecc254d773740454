"""What `--help` shows is short, and true."""

import contextlib
import io
import re
import shlex

import pytest

from lit_mm.cli import COMMANDS, main
from lit_mm.cli.compose import compose
from lit_mm.cli.help import TRAIN_EXAMPLES
from lit_mm.models.recipes import recipe_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.training.run.trainer import check_options
from tests.cli.test_own_project import write
from tests.support import command, python

EXAMPLES = [example for examples in TRAIN_EXAMPLES.values() for example in examples]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("data/captions.csv", "data/chats.json"):
        write(name, "")


def help_of(name, monkeypatch):
    monkeypatch.setattr("sys.argv", ["lit-mm", name, "--help"])
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main()
    return out.getvalue()


def test_the_help_of_train_fits_one_screen_above_the_prompt_and_shows_every_example(monkeypatch):
    shown = help_of("train", monkeypatch)
    assert len(shown.splitlines()) <= 23 and max(map(len, shown.splitlines())) <= 80
    assert all(words in shown for words, _ in EXAMPLES)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_fits_a_line(name, monkeypatch):
    examples = re.findall(rf"(?m)^  lit-mm {name} .*", help_of(name, monkeypatch))
    assert examples and max(map(len, examples)) <= 80


@pytest.mark.slow
def test_the_help_of_train_comes_without_torch():
    show = "import sys; sys.argv = ['lit-mm', 'train', '-h']; from lit_mm.cli import main; main(); print(*sys.modules)"
    printed = python("-c", show).stdout.split()
    assert "model=smolvlm" in printed and not {"torch", "transformers"} & set(printed)


@pytest.mark.parametrize("words", [words for words, _ in EXAMPLES if not words.startswith("-")])
def test_each_override_of_the_help_is_taken_by_the_class_that_it_is_for(words):
    settings = compose(["data/captions.csv", *shlex.split(words)]).settings
    Arguments.parse(settings.data)
    check_options(settings)
    if settings.model["kind"] == "tiny":
        recipe_of(settings.model)
    assert settings != compose(["data/captions.csv"]).settings


def test_the_choices_that_the_help_names_exist():
    said = " ".join(meaning for _, meaning in EXAMPLES)
    for word in ("model=qwen3_vl", "model=gemma3", "trainer=fsdp"):
        assert re.search(rf"\b{word.partition('=')[2]}\b", said)
        assert compose(["data=custom", word]).groups == sorted(["data", word.partition("=")[0]])


def test_the_flags_of_the_help_stand_anywhere(monkeypatch):
    seeds = []
    monkeypatch.setattr("lit_mm.training.run.launch.launch", lambda request, **_: seeds.append(request.settings.seed))
    (sweep,) = (shlex.split(words) for words, _ in EXAMPLES if words.startswith("-"))
    printed = command("train", "data/captions.csv", *sweep, "run_dir=my sweep")
    assert seeds == [0, 1, 2] and printed.endswith(" report 'my sweep'\n")
    assert "path: data/captions.csv" in command("train", "seed=1", "--cfg", "job", "data/captions.csv")

"""Runs the manual's command lines in this process. bash splits each into words, so its quoting is tested too."""

import argparse
import contextlib
import io
import os
import re
import runpy
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

from lightning.pytorch import LightningModule

from tests.support import ROOT, command
from tests.warm import warm_starts

STEPS = 2
SHORT = [
    f"trainer.max_steps={STEPS}",
    "trainer.limit_val_batches=1",
    "trainer.limit_test_batches=1",
    "data.num_workers=0",
]
FILE_COMMANDS = {"cat", "cp", "echo", "grep", "head", "ls", "mkdir", "mv", "rm", "tail", "wc"}
SERVERS = {"transformers", "llama-server", "vllm"}
CLUSTER_COMMANDS = {"sbatch", "scancel", "scontrol", "squeue", "kill", "tensorboard"}


def words_of(line):
    done = subprocess.run(["bash", "-uc", f"printf '%s\\0' {line}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("\0")[:-1]


def _launched(words):
    """The Python command line that `srun` or `torchrun` would start on each rank."""
    if words[0] == "srun":
        start = next(at for at, word in enumerate(words) if word in ("python", "lit-mm", "torchrun"))
        return _launched(words[start:])
    if words[0] == "torchrun":
        from torch.distributed.run import parse_args

        parsed = parse_args(words[1:])
        return ["python", *["-m"] * parsed.module, parsed.training_script, *parsed.training_script_args]
    return words


def _plain(words):
    """With each spelling of our command as `lit-mm`."""
    words = _launched(words)
    if words[:2] == ["python", "train.py"]:
        return ["lit-mm", "train", *words[2:]]
    return ["lit-mm", *words[3:]] if words[:3] == ["python", "-m", "lit_mm"] else words


def _without_variables(words):
    """Set the variables that the line starts with or exports, and return the rest."""
    words = words[words[0] == "export" :]
    while words and (variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
        os.environ[variable[1]], words = variable[2], words[1:]
    return words


def _shortened(arguments):
    """Hydra takes its overrides only in one unbroken row."""
    overrides = [at for at, word in enumerate(arguments) if "=" in word and not word.startswith("-")]
    end = overrides[-1] + 1 if overrides else len(arguments)
    return [*arguments[:end], *SHORT, *arguments[end:]]


def _ctrl_c_in_the_first_step():
    take_step = LightningModule.optimizer_step

    def interrupted(module, *arguments, **options):
        if module.global_step == 0:
            signal.raise_signal(signal.SIGINT)
        take_step(module, *arguments, **options)

    return mock.patch.object(LightningModule, "optimizer_step", interrupted)


def run(line):
    """A comment that says `Ctrl-C` has one sent in the first step, and `exits with N` expects that status."""
    line, _, comment = line.partition(" # ")
    line, *rest = re.split(r" (?=[|>] )", line, maxsplit=1)
    interrupted, stated = "Ctrl-C" in comment, re.search(r"exits with (\d+)", comment)
    expected = 128 + signal.SIGINT if interrupted else int(stated[1]) if stated else 0
    status, printed = 0, ""
    with contextlib.ExitStack() as stack:
        if not line.startswith("export "):
            stack.enter_context(mock.patch.dict(os.environ))
        if interrupted:
            stack.enter_context(_ctrl_c_in_the_first_step())
        try:
            if words := _without_variables(words_of(line)):
                printed = _output_of(_plain(words))
        except SystemExit as stop:
            status = stop.code or 0
    assert status == expected, f"it exited with {status}"
    if rest:
        subprocess.run(["bash", "-c", f"cat {rest[0]}"], input=printed, text=True, check=True)


def _output_of(words):
    if words[:2] == ["lit-mm", "train"]:
        with warm_starts():
            return command("train", *_shortened(words[2:]))
    if words[0] == "lit-mm":
        return command(*words[1:])
    if words[:3] == ["python", "-m", "zipfile"]:
        zipfile.main(words[3:])
        return ""
    if words[0] in FILE_COMMANDS:
        return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert words[0] == "python" and words[1].endswith(".py"), "the test cannot run this: see tests/manual/shell.py"
    arguments = [str(STEPS) if word.isdecimal() else word for word in words[1:]]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(words[1], run_name="__main__")
    return printed.getvalue()


def is_checked_set_up(line):
    """Whether the line installs, or calls `make` or a benchmark. If so, what it names must exist."""
    words = line.partition(" #")[0].split()
    if words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), "no such target"
    elif words[:2] == ["pip", "install"]:
        extras = [name for listed in re.findall(r"(?<!transformers)\[(.*?)\]", line) for name in listed.split(",")]
        assert all(f"\n{name} = [" in (ROOT / "pyproject.toml").read_text() for name in extras), "no such extra"
    elif words[:3] == ["python", "-m", "benchmarks"]:
        from benchmarks.__main__ import NAMES

        assert {word for word in words[4:] if word.islower() and word[0] != "-"} <= {*NAMES, "families"}
    elif words[:2] == ["python", "-m"] and words[2].startswith("benchmarks."):
        assert (ROOT / f"{words[2].replace('.', '/')}.py").is_file(), "no such benchmark"
    else:
        return words[0] in ("git", "cd", "source") or words[1:3] == ["-m", "venv"]
    return True


def check(line):
    """All that can be known of a command without its hardware, model or data."""
    with mock.patch.dict(os.environ, {name: "1" for name in re.findall(r"\$\{?([A-Z_]+)", line)}):
        words = _without_variables(words_of(line))
    words = words and _plain(words)
    if words[:2] == ["lit-mm", "train"]:
        _check_training(words[2:])
    elif words[:1] == ["lit-mm"]:
        _check_flags(words[1:])
    elif words[:1] == ["python"]:
        assert Path(words[1]).is_file() or words[1].startswith("llama.cpp/"), "no such script"
    else:
        assert not words or words[0] in CLUSTER_COMMANDS | SERVERS | FILE_COMMANDS, (
            "the test does not know this command"
        )


def _check_training(arguments):
    """Each job of a sweep is composed here, and so none is submitted."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.override_parser.overrides_parser import OverridesParser

    jobs = [arguments]
    if {"-m", "--multirun"} & {*arguments}:
        overrides = [word for word in arguments if word not in ("-m", "--multirun")]
        paths = [word for word in overrides if "=" not in word and not word.startswith("~")]
        parsed = OverridesParser.create().parse_overrides([word for word in overrides if word not in paths])
        jobs = [[*paths, *job] for job in BasicSweeper.split_arguments(parsed, None)[0]]
    for job in jobs:
        with mock.patch("lit_mm.training.run.launch.launch", side_effect=_check_settings) as launch:
            command("train", *job)
        launch.assert_called_once()


def _check_settings(request, **_):

    from lit_mm import MultimodalDataModule
    from lit_mm.models.recipes import recipe_of
    from lit_mm.training.run.trainer import check_options

    settings = request.settings
    check_options(settings)
    recipe_of(settings.model)[1].check(*settings.optimization)
    MultimodalDataModule(**{**settings.data, "processor": "tiny"})


class _Parsed(Exception):
    pass


def _check_flags(arguments):
    def parse_only(name):
        parse = getattr(argparse.ArgumentParser, name)

        def parsed(*given):
            raise _Parsed(parse(*given))

        return mock.patch.object(argparse.ArgumentParser, name, parsed)

    from lit_mm.cli.compose import compose

    with parse_only("parse_args"), parse_only("parse_intermixed_args"):
        try:
            command(*arguments)
        except _Parsed as stop:
            words = getattr(stop.args[0], "overrides", [])
    if overrides := [word for word in words if "=" in word and not word.startswith(("step=", "steps=", "out="))]:
        compose(overrides)

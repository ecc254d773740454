"""docs/reference/commands.md, from what each command's `--help` is made of."""

import argparse
import contextlib
import io
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from unittest import mock

from lit_mm.cli import COMMANDS, main
from manual.docstrings import Undocumented, fenced, one_line, table


def printed_by(*words: str) -> str:
    """What `lit-mm WORDS` prints."""
    out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with (
        mock.patch.object(sys, "argv", ["lit-mm", *words]),
        mock.patch.dict(os.environ, COLUMNS="100"),
        contextlib.redirect_stdout(out),
    ):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
    return out.buffer.getvalue().decode()


def _arguments(parser: argparse.ArgumentParser) -> Iterator[list[str]]:
    for action in parser._actions:
        if "--help" in action.option_strings or action.help == argparse.SUPPRESS:
            continue
        if not action.help:
            raise Undocumented(f"{action.dest} of {parser.prog}")
        choices = action.choices and "{" + ",".join(action.choices) + "}"
        if action.option_strings:
            value = "" if action.nargs == 0 else f" {action.metavar or choices or action.dest.upper()}"
            name = ", ".join(f"`{flag}{value}`" for flag in action.option_strings)
        else:
            name = f"`{action.metavar or choices or action.dest}`"
        meaning = action.help % vars(action)
        yield [name, meaning[:1].upper() + meaning[1:]]


def _described(parser: argparse.ArgumentParser) -> Iterator[str]:
    """Not the text of `--help` itself, which each version of Python lays out differently."""
    description = re.sub(r"^`lit-mm \w+`: (.)", lambda start: start[1].upper(), parser.description or "")
    yield description
    yield fenced("\n    ".join(textwrap.wrap(one_line(parser.format_usage()), 96, break_on_hyphens=False)), "text")
    yield table(("argument", "meaning"), _arguments(parser))
    if parser.epilog:
        yield fenced(parser.epilog, "text")


def parts() -> Iterator[str]:
    yield "# Commands\n\n`lit-mm COMMAND --help` prints the same. `python train.py` is `lit-mm train`."
    yield table(("command", "purpose"), ([f"[{name}](#lit-mm-{name})", purpose] for name, purpose in COMMANDS.items()))
    for name in COMMANDS:
        yield f"## lit-mm {name}"
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
            text = printed_by(name, "--help")
        yield from _described(print_help.call_args.args[0]) if print_help.called else [fenced(text, "text")]

"""The `lit-mm` command. Each subcommand is imported when it is called, so that `dump` starts without torch."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from lit_mm.errors import ConfigError, LitMMError, LitMMWarning, unknown, warn

COMMANDS = {
    "train": "train, test or predict, on your datasets or on the demo",
    "dump": "print what a reader understood of a dataset, as JSON Lines",
    "check": "read every sample and list the faults",
    "verify": "check that a model is fed correctly, with or without its weights",
    "preview": "show the training batches as an HTML page",
    "review": "show a run's worst samples and likely wrong labels as an HTML page",
    "predict": "write a model's answers for new images, as lines, a table or labels",
    "compare": "compare two runs: scores with 95% intervals, and a page of what changed",
    "chat": "ask a checkpoint about an image",
    "export": "write a checkpoint as a folder that transformers loads",
    "report": "summarise a sweep: means and intervals over seeds, a CSV and a plot",
    "cache": "show what is in the cache, or prune it",
}
_TAKE_SETTINGS = ("train", "check", "verify", "preview", "predict")


def take_option(*flags: str) -> str | None:
    """Remove an option from the command line, and return its last value."""
    value, kept, words = None, [], iter(sys.argv)
    for word in words:
        flag, joined, rest = word.partition("=")
        if flag not in flags:
            kept.append(word)
        elif not (value := rest if joined else next(words, None)):
            raise ConfigError(f"{flag} needs a folder.")
    sys.argv[:] = kept
    return value


@contextmanager
def plain_messages() -> Iterator[None]:
    """Our warnings and errors as one line each. HYDRA_FULL_ERROR=1 brings the traceback back."""
    standard, shown = warnings.formatwarning, set[str]()

    def formatted(message: Any, category: type[Warning], *rest: Any, **options: Any) -> str:
        if category is not LitMMWarning:
            return standard(message, category, *rest, **options)
        is_new = str(message) not in shown  # Python forgets what it has shown at each `catch_warnings`.
        shown.add(str(message))
        return f"warning: {message}\n" if is_new else ""

    warnings.formatwarning = formatted  # type: ignore[assignment]
    try:
        yield
    except LitMMError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        warnings.formatwarning = standard


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Importing torch and Lightning makes many objects that live to the end. The collector need not walk them."""
    if "lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        listed = "\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: lit-mm COMMAND [--help]\n\n{listed}\n\nStart with the demo: lit-mm train")
        return
    command = sys.argv.pop(1)
    sys.path.append(os.getcwd())  # So that a `_target_` can name the user's own module, as under `python train.py`.
    with plain_messages():
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        if command not in _TAKE_SETTINGS and take_option("--config-dir", "-cd"):
            warn(f"--config-dir has no effect on `{command}`, which reads only the files that it is given.")
        with heavy_imports():
            module = import_module(f"lit_mm.cli.{command}")
        module.main()

"""The `lit-mm` command. Each subcommand is imported when it is called, so that `dump` starts without torch."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from lit_mm.errors import LitMMError, LitMMWarning, unknown

COMMANDS = {
    "train": "train, test or predict; takes Hydra overrides",
    "dump": "print what a reader understood of a dataset, as JSON Lines",
    "check": "read every sample and list the faults",
    "preview": "show the training batches as an HTML page",
    "chat": "ask a checkpoint about an image",
    "export": "write a checkpoint as a folder that transformers loads",
    "report": "summarise a sweep: means and intervals over seeds, a CSV and a plot",
}


@contextmanager
def plain_messages() -> Iterator[None]:
    """Our warnings and errors as one line each. HYDRA_FULL_ERROR=1 brings the traceback back."""
    standard = warnings.formatwarning

    def formatted(message: Any, category: type[Warning], *rest: Any, **options: Any) -> str:
        return f"warning: {message}\n" if category is LitMMWarning else standard(message, category, *rest, **options)

    warnings.formatwarning = formatted  # type: ignore[assignment]
    try:
        yield
    except LitMMError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        warnings.formatwarning = standard


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        listed = "\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: lit-mm COMMAND [--help]\n\n{listed}")
        return
    command = sys.argv.pop(1)
    sys.path.append(os.getcwd())  # So that a `_target_` can name the user's own module, as under `python train.py`.
    with plain_messages():
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        import_module(f"lit_mm.cli.{command}").main()

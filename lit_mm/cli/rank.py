"""`python -m lit_mm.cli.rank RUN/config.yaml`: the command line of every rank that `lit-mm train` starts."""

import os
import sys
from pathlib import Path

from lit_mm.cli import heavy_imports, plain_messages
from lit_mm.runtime import signals

if __name__ == "__main__":
    if launcher := os.environ.pop("LIT_MM_LAUNCHER", None):
        signals.end_with(int(launcher))
    # A Ctrl-C comes twice: from the terminal, and through the launcher. A real second one ends the launcher.
    with plain_messages(), signals.stopping_on_signals(second_interrupt_kills=False):
        with heavy_imports():
            from lit_mm.training.config.settings import Settings
            from lit_mm.training.run.process import run

        run(Settings.from_yaml(Path(sys.argv[1]).read_text(encoding="utf-8")))

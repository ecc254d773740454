"""Commands and paths as a user can paste them into the shell that started this run."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def short_path(path: str | Path) -> str:
    """Relative if it lies in the working folder."""
    path = Path(path).absolute()
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return os.path.join(".", relative) if relative.startswith(("-", "~")) else relative


def command_line(*words: str) -> str:
    """`lit-mm WORDS`. After `make train`, the program is in an environment that is not on the PATH."""
    own, found = Path(sys.executable).with_name("lit-mm"), shutil.which("lit-mm")
    if found and (not own.is_file() or own.samefile(found)):
        program = ["lit-mm"]
    else:
        program = [short_path(own)] if own.is_file() else [short_path(sys.executable), "-m", "lit_mm"]
    return " ".join(map(_quoted, [*program, *words]))


def _quoted(word: str) -> str:
    """`shlex` takes five characters for each apostrophe, and Hydra's values have many."""
    return f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)

"""Messages, tables and commands to paste, for the terminal.

Users' text is never read as markup, nor as a command to the terminal.
"""

import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rich import box, get_console
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TimeElapsedColumn, track
from rich.table import Table

T = TypeVar("T")

_WITHOUT_A_TERMINAL = os.terminal_size((100, 24))
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def screen_size() -> os.terminal_size:
    """For what has to fit on one screen."""
    console = Console()
    return os.terminal_size(console.size) if console.file.isatty() else _WITHOUT_A_TERMINAL


def _print(content: str | Table, **options: Any) -> None:
    """Through `sys.stdout`, which a running progress bar replaces, so that the text lands above the bar."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.file.isatty():
        console.width = 200
    with console.capture() as captured:
        console.print(content, **options)
    print(captured.get(), end="", file=sys.stdout, flush=True)


def _harmless(text: object) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(text))


def show(text: str) -> None:
    _print(_harmless(text), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for number, name in enumerate(header):
        table.add_column(name, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_harmless, row))
    show(f"\n{title}")
    _print(table)
    show("")


def with_progress(items: Iterable[T], what: str, total: int | None = None, shown: bool = True) -> Iterable[T]:
    """The items, with a bar while they are taken. It is drawn on a terminal only."""
    hidden = not (shown and sys.stderr.isatty())
    return track(items, escape(_harmless(what)), total, console=Console(stderr=True), transient=True, disable=hidden)


@contextmanager
def working(what: str) -> Iterator[None]:
    """A moving bar and a clock, for work of unknown length. It is drawn on a terminal only, below Lightning's bars."""
    console = get_console()  # Lightning's. The bars of two consoles would draw over each other.
    if not console.is_interactive:
        yield
        return
    columns, done = ("{task.description}", BarColumn(), TimeElapsedColumn()), threading.Event()

    def draw() -> None:  # Lightning draws its console only after a batch.
        while not done.wait(0.2):
            bar.refresh()

    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        bar.add_task(escape(_harmless(what)), total=None)
        (drawing := threading.Thread(target=draw, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            drawing.join()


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

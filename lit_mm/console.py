"""Messages and tables for the terminal. Users' text is never read as markup."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def show(text: str) -> None:
    _console().print(text, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left")
    for number, name in enumerate(header):
        table.add_column(name, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    _console().print(table)

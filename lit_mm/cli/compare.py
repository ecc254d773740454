"""`lit-mm compare`: each score of two runs with a 95% interval on the difference, and a page of what changed."""

import argparse
from collections import Counter
from pathlib import Path

from lit_mm.cli.help import parser_for
from lit_mm.errors import ConfigError
from lit_mm.runtime.console import command_line, short_path, show, show_table
from lit_mm.runtime.outputs import Output, starts_like

_IS_PAGE = starts_like(rb"<!doctype html>.{0,10000}lit_mm compare</title>")
_IS_JSON = starts_like(rb'\{"version": \d+, "runs": ')


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("compare", __doc__, "runs/untrained runs/mine", "runs/a runs/b --entry test.receipts --by wer")
    parser.add_argument("first", type=Path, metavar="A", help="a run's folder, or a file in its predictions/")
    parser.add_argument(
        "second", type=Path, nargs="?", metavar="B", help="the same of the other run; a difference is B minus A"
    )
    parser.add_argument("--entry", metavar="STAGE.NAME", help="default: all val and test entries that both runs have")
    parser.add_argument("--by", metavar="SCORE", help="the score that says which samples got better and worse")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the comparison as JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page; default: compare.A.html in B's folder")
    return parser


def _second_run_needed(run: Path) -> ConfigError:
    """The run's own settings without its checkpoint give the model that it started from."""
    run = run.absolute()
    untrained = short_path(run.with_name(f"{run.name}_untrained"))
    mode = "test" if any(run.glob("predictions/*.jsonl")) else "validate"
    settings = "--config-path", short_path(run), "--config-name", "config", f"mode={mode}", "ckpt=null"
    return ConfigError(
        "give two runs. To compare this one with the model that it started from:\n"
        f"  {command_line('train', *settings, 'run_dir=' + untrained)}\n"
        f"  {command_line('compare', untrained, short_path(run))}"
    )


def main() -> None:
    arguments = _parser().parse_args()
    if arguments.second is None:
        raise _second_run_needed(arguments.first)
    from lit_mm.tools.compare.comparison import compare
    from lit_mm.tools.review.json_file import comparison_json
    from lit_mm.tools.review.page import comparison_page

    first, second = arguments.first.expanduser(), arguments.second.expanduser()
    path = arguments.out or (second if second.is_dir() else Path()) / f"compare.{first.resolve().name}.html"
    page = Output(path, "lit-mm compare", _IS_PAGE, "Give another with --out.")
    json_file = arguments.json and Output(arguments.json, "lit-mm compare", _IS_JSON, "Give another with --json.")
    comparison = compare(first, second, arguments.entry, arguments.by)
    rows = [one.cells() for one in comparison.differences if one.is_main]
    title = "A is {}, and B is {}".format(*comparison.runs)
    show_table(title, ["entry", "score", "A", "B", "B - A", "95% interval", "B is"], rows, text_columns=2)
    for note in comparison.notes:
        show(note)
    for entry in comparison.entries:
        counts = sorted(Counter(sample.verdict for sample in entry.samples).items())
        changes = ", ".join(f"{count:,} {verdict}" for verdict, count in counts) or "none changed"
        show(f"{entry.label}: samples by {entry.ranked_by}: {changes}.")
    if json_file:
        json_file.write_text(comparison_json(comparison))
    page.write_text(comparison_page(comparison))
    show(f"Wrote {short_path(path)}" + (f" and {arguments.json}" if json_file else ""))

"""`lit-mm review`: a run's worst samples, its loss spikes, and the labels that are probably wrong, as an HTML page."""

import argparse
from pathlib import Path

from lit_mm.cli.help import add_loading_flags, parser_for
from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import is_writable
from lit_mm.runtime.console import short_path, show
from lit_mm.runtime.validation import Whole, check


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("review", __doc__, "runs/mine", "runs/mine --entry train.captions --json review.json")
    parser.add_argument("run", type=Path, help="a run's folder, or one of its checkpoints")
    parser.add_argument(
        "overrides", nargs="*", help="data settings that differ from the run's, as in data.train.NAME.path=PATH"
    )
    parser.add_argument(
        "--entry",
        metavar="STAGE.NAME",
        help="the entry to review; default: all val and test entries. "
        "A train entry is ranked by how likely its labels are wrong",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the review as JSON")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the page; default: review.html or review.STAGE.NAME.html in the run"
    )
    parser.add_argument(
        "--generate",
        type=int,
        default=1000,
        metavar="COUNT",
        help="how many of an entry's worst samples get a prediction; default: %(default)s",
    )
    add_loading_flags(parser)
    return parser


def _check_writable(path: Path, flag: str, start: bytes) -> None:
    """Before the work, which may take an hour. A file that has another `start` is no earlier review, and is kept."""
    folder = next(parent for parent in (*path.absolute().parents, path.absolute()) if parent.exists())
    if path.is_dir() or not folder.is_dir() or not is_writable(folder):
        raise ConfigError(f"cannot write the file {path}. Give another with {flag}.")
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(len(start)) not in (start, b""):
                raise ConfigError(f"{flag} would overwrite {path}, which is no review. Give another file.")


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    check("--generate", arguments.generate, Whole)
    from lit_mm.tools.review.json_file import write_json
    from lit_mm.tools.review.page import write_page
    from lit_mm.tools.review.runs import open_run, review_run

    run = open_run(arguments.run, arguments.overrides, arguments.trust, arguments.base)
    page = arguments.out or run.folder / ".".join(filter(None, ("review", arguments.entry, "html")))
    _check_writable(page, "--out", b"<!doctype html>")
    if arguments.json:
        _check_writable(arguments.json, "--json", b'{"version": 1, "run": ')
    show(f"Reviewing {short_path(run.checkpoint)}, of step {run.step:,}")
    review = review_run(run, arguments.entry, arguments.generate)
    if arguments.json:
        write_json(review, arguments.json)
    write_page(review, page)
    for entry in review.entries:
        worst = ", ".join(sample.key for sample in entry.samples[:3]) or "none"
        show(f"{entry.label}: {len(entry.samples):,} samples. The worst by {entry.ranked_by}: {worst}")
    if review.spikes:
        show(f"The loss has spikes at the steps {', '.join(str(spike.step) for spike in review.spikes)}.")
    for note in review.notes:
        show(note)
    show(f"Wrote {short_path(page)}" + (f" and {arguments.json}" if arguments.json else ""))

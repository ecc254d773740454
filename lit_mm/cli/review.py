"""`lit-mm review`: a run's worst samples, its loss spikes, and the labels that are probably wrong, as an HTML page."""

import argparse
from pathlib import Path

from lit_mm.cli.help import add_loading_flags, parser_for
from lit_mm.runtime.console import short_path, show
from lit_mm.runtime.outputs import Output, starts_like
from lit_mm.runtime.validation import Whole, check

_IS_PAGE = starts_like(rb"<!doctype html>.{0,10000}lit_mm review</title>")
_IS_JSON = starts_like(rb'\{"version": \d+, "run": .{0,10000}, "checkpoint": ')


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
    parser.add_argument(
        "--step",
        type=int,
        action="append",
        default=[],
        metavar="STEP",
        help="also show this training step's samples with their pictures, as the highest spikes are shown",
    )
    add_loading_flags(parser)
    return parser


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    check("--generate", arguments.generate, Whole)
    from lit_mm.tools.review.json_file import review_json
    from lit_mm.tools.review.page import review_page
    from lit_mm.tools.review.runs import open_run, review_run

    run = open_run(arguments.run, arguments.overrides, arguments.trust, arguments.base)
    path = arguments.out or run.folder / ".".join(filter(None, ("review", arguments.entry, "html")))
    page = Output(path, "lit-mm review", _IS_PAGE, "Give another with --out.")
    json_file = arguments.json and Output(arguments.json, "lit-mm review", _IS_JSON, "Give another with --json.")
    show(f"Reviewing {short_path(run.checkpoint)}, of step {run.step:,}")
    review = review_run(run, arguments.entry, arguments.generate, arguments.step)
    if json_file:
        json_file.write_text(review_json(review))
    page.write_text(review_page(review))
    for entry in review.entries:
        worst = ", ".join(sample.key for sample in entry.samples[:3]) or "none"
        ranking = f" The worst by {entry.ranked_by}: {worst}" if entry.can_judge else ""
        show(f"{entry.label}: {len(entry.samples):,} samples.{ranking}")
    if steps := [str(spike.step) for spike in review.spikes if spike.usual is not None]:
        show(f"The loss has spikes at the steps {', '.join(steps)}.")
    for note in review.notes:
        show(note)
    show(f"Wrote {short_path(path)}" + (f" and {arguments.json}" if arguments.json else ""))

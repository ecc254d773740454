"""`lit-mm report`: a sweep's scores as a table, a CSV and a plot against k."""

from pathlib import Path

from lit_mm.cli.help import parser_for
from lit_mm.tools.report import report


def main() -> None:
    parser = parser_for("report", __doc__, "runs/sweep")
    parser.add_argument("sweep", type=Path, metavar="SWEEP_DIR", help="the run_dir of a `lit-mm train -m` command")
    report(parser.parse_args().sweep)

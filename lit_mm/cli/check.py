"""`lit-mm check`: read every sample of a run's entries and list the faults. Exits with 1 if there are any."""

from pathlib import Path

from lit_mm.cli.compose import add_config_dir, compose
from lit_mm.cli.help import TRAINING_WORDS, parser_for


def main() -> None:
    parser = parser_for(
        "check", __doc__, "data/captions.csv", "data/cells data.split=train data.val.split=val --json faults.json"
    )
    parser.add_argument("overrides", nargs="*", metavar="WORD", help=TRAINING_WORDS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every finding to this file")
    parser.add_argument(
        "--no-near-copies", action="store_true", help="do not look for altered copies of val and test images"
    )
    add_config_dir(parser)
    arguments = parser.parse_intermixed_args()
    request = compose(arguments.overrides, arguments.config_dir)
    from lit_mm.tools.check import check, place_paths_alone

    placed = place_paths_alone(request, arguments.overrides)
    if check(request, arguments.json, near_copies=not arguments.no_near_copies, placed=placed):
        raise SystemExit(1)

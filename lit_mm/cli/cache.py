"""`lit-mm cache`: show what lit_mm keeps in its cache, or prune it. What a running job uses is never removed."""

from lit_mm.cli.help import parser_for
from lit_mm.errors import ConfigError
from lit_mm.tools.cache_contents import prune_cache, show_cache


def main() -> None:
    parser = parser_for("cache", __doc__, "", "prune --older-than 30 --dry-run")
    parser.add_argument(
        "action", nargs="?", choices=("show", "prune"), default="show", help="prune removes what is outdated"
    )
    more = parser.add_mutually_exclusive_group()
    more.add_argument("--older-than", type=float, metavar="DAYS", help="also prune what was last used before that")
    more.add_argument("--all", action="store_true", help="prune everything")
    parser.add_argument("--dry-run", action="store_true", help="only list what prune would remove")
    arguments = parser.parse_args()
    if arguments.older_than is not None and not arguments.older_than >= 0:
        raise ConfigError(f"--older-than must be a number of days, 0 or more, not {arguments.older_than:g}.")
    if arguments.action == "prune":
        prune_cache(arguments.older_than, arguments.all, arguments.dry_run)
    elif arguments.all or arguments.dry_run or arguments.older_than is not None:
        raise ConfigError("--older-than, --all and --dry-run are options of `lit-mm cache prune`.")
    else:
        show_cache()

"""A sweep's scores as a table, a CSV and a plot against k."""

import csv
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from lit_mm.errors import DataError
from lit_mm.runtime.cache import replacing
from lit_mm.runtime.console import show, show_table
from lit_mm.tools.sweeps import K_SHOT, Summary, read_jobs, summarise


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _names(summary: Summary) -> list[str]:
    return [*summary.settings.values(), summary.entry, summary.metric, summary.part]


def write_csv(path: Path, header: Sequence[str], summaries: Sequence[Summary]) -> None:
    with replacing(path) as draft, open(draft, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*map(_inert, header), "seeds", "mean", "ci95"])
        writer.writerows([*map(_inert, _names(item)), item.seeds, item.mean, item.margin] for item in summaries)


def write_plot(path: Path, summaries: Sequence[Summary]) -> None:
    """A panel per entry and metric, and in it a line per part and other setting."""
    from matplotlib.figure import Figure

    panels = [list(items) for _, items in groupby(summaries, lambda item: (item.entry, item.metric))]
    columns = min(3, len(panels))
    figure = Figure(figsize=(4 * columns, 3.2 * -(-len(panels) // columns)), layout="constrained")
    for number, items in enumerate(panels, 1):
        axes, lines = figure.add_subplot(-(-len(panels) // columns), columns, number), dict[str, list[Summary]]()
        for item in sorted(items, key=lambda item: int(item.settings[K_SHOT])):
            others = [value for key, value in item.settings.items() if key != K_SHOT]
            lines.setdefault(", ".join([item.part, *others]), []).append(item)
        for label, line in lines.items():
            ks, means, margins = zip(
                *((int(item.settings[K_SHOT]), item.mean, item.margin or 0) for item in line), strict=True
            )
            axes.errorbar(ks, means, margins, marker="o", capsize=3, label=label.replace("$", r"\$"))
        axes.set(
            title=f"{items[0].entry}: {items[0].metric}",
            xlabel="k",
            xticks=sorted({int(item.settings[K_SHOT]) for item in items}),
        )
        axes.legend(fontsize="small")
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


def report(sweep: Path) -> None:
    jobs = read_jobs(sweep)
    for job in jobs:
        if job.scores is None:
            show(f"Failed, and left out: {job.folder}: {job.cause}")
    summaries = summarise(jobs)
    if not summaries:
        raise DataError(f"{sweep}: no job finished with val or test scores.")
    header = [*(key.removeprefix("data.fewshot.") for key in summaries[0].settings), "entry", "metric", "part"]
    rows = [[*_names(s), s.seeds, f"{s.mean:.4f}", "" if s.margin is None else f"± {s.margin:.4f}"] for s in summaries]
    show_table("Mean over seeds", [*header, "seeds", "mean", "95% interval"], rows, text_columns=len(header))
    write_csv(sweep / "report.csv", header, summaries)
    show(f"Wrote {sweep / 'report.csv'}")
    if by_k := [item for item in summaries if item.settings.get(K_SHOT, "").isdecimal()]:
        write_plot(sweep / "report.png", by_k)
        show(f"Wrote {sweep / 'report.png'}")

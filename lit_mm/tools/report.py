"""`lit-mm report`: the jobs of a sweep, grouped by their settings, with each score's mean and interval over the seeds.

It is shown as a table, and written as a CSV and as a plot against k.
"""

import csv
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from scipy.special import stdtrit

from lit_mm.errors import ConfigError, DataError
from lit_mm.results import TROUBLES
from lit_mm.runtime.console import show, show_table
from lit_mm.runtime.outputs import Output, inert, starts_like
from lit_mm.training.config.settings import CONFIG_KEYS, rule_of

K_SHOT = "data.fewshot.k_shot"
_UNFINISHED = ".unfinished.json"
_NO_SETTING = re.compile(r"(^|\.)seed$|^init_from$|^mode$|^data\.(train|val|test|predict)(\.|$)")
"""These are no columns. The seeds of a few-shot sweep may each start from their own base run."""
_ENTRY = re.compile(r"data\.(train|val|test)\.")
_NO_SCORE = ("samples", *TROUBLES)
_MAIN_PARTS = ("all", "base", "novel")
_MOST_PARTS = 8
"""Of more categories or groups than this, a panel draws only the main parts."""
_IS_TABLE = starts_like(rb"([^\n]*,)?entry,metric,part,seeds,mean,ci95\b")
_IS_PLOT = starts_like(rb"\x89PNG.{0,100}Software\0Matplotlib.{0,100}pHYs\0\0\x10\xeb")
"""Matplotlib's, at our 110 dots an inch, which are 0x10EB a metre."""
_MOVE_IT = "Move that file, and run the command again."


@dataclass(frozen=True)
class Job:
    folder: Path
    settings: dict[str, str]
    scores: dict[str, float] | None
    """None if it did not finish."""
    choices: dict[str, str]
    """The file of each config group, where its config.yaml names them."""

    @property
    def cause(self) -> str:
        if (note := self.folder / "error.txt").is_file():
            return note.read_text(encoding="utf-8").strip()
        return "it has not ended" if (self.folder / _UNFINISHED).exists() else "it left no metrics.json"


@dataclass(frozen=True)
class Summary:
    settings: dict[str, str]
    entry: str
    metric: str
    part: str
    """`all`, or a group such as `base` or `novel`."""
    seeds: int
    mean: float
    margin: float | None
    """Half the width of the 95% interval; None for one seed."""


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, str(value)


def _job(folder: Path) -> Job:
    saved, result = folder / "config.yaml", folder / "metrics.json"
    try:
        config = yaml.safe_load(saved.read_text(encoding="utf-8")) if saved.is_file() else {}
        scores = json.loads(result.read_text(encoding="utf-8")) if result.is_file() else None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{folder}: its config.yaml or metrics.json is damaged: {error}") from None
    choices = (config.pop("choices", None) if isinstance(config, dict) else None) or {}
    settings = {key: value for key, value in _flat(config) if key != "run_dir"}
    ended = not any((folder / name).exists() for name in ("error.txt", _UNFINISHED))
    return Job(folder, settings, scores if ended else None, choices)


def read_jobs(sweep: Path) -> list[Job]:
    folders = {file.parent for name in ("config.yaml", "error.txt", _UNFINISHED) for file in sweep.rglob(name)}
    folders = {folder for folder in folders if "earlier_runs" not in folder.relative_to(sweep).parts}
    if not folders:
        raise ConfigError(f"{sweep} holds no runs. Give the run_dir of a sweep.")
    return [_job(folder) for folder in sorted(folders, key=lambda path: (len(str(path)), str(path)))]


def t_quantile(freedom: int) -> float:
    """The t that Student's distribution exceeds in size with a chance of 5%."""
    return float(stdtrit(freedom, 0.975))


def _varied(jobs: Sequence[Job], key: str) -> bool:
    return len({job.settings.get(key) for job in jobs}) > 1


def _file_name(path: str, others: Collection[str]) -> str:
    """The shortest end of `path` that none of the other paths has."""
    parts = PurePosixPath(path).parts
    for count in range(1, len(parts)):
        if all(PurePosixPath(other).parts[-count:] != parts[-count:] for other in others if other != path):
            return "/".join(parts[-count:])
    return path


def _entry_label(job: Job, peers: Sequence[Job]) -> str:
    """What sets a job's entries apart from those of its peers."""
    own = {key: value for key, value in sorted(job.settings.items()) if _ENTRY.match(key) and _varied(peers, key)}
    for key in own:
        if key.endswith(".path"):
            own[key] = _file_name(own[key], {peer.settings[key] for peer in peers if key in peer.settings})
    return " ".join(f"{key.removeprefix('data.')}={value}" for key, value in own.items())


def _labels(jobs: Sequence[Job]) -> list[dict[str, str]]:
    """Each job's columns. Jobs with the same columns are seeds of one experiment.

    A config group whose file varies is a column, and stands for those of its keys that the file decides.
    """
    groups = sorted({group for job in jobs for group in job.choices}) if all(job.choices for job in jobs) else []
    groups = [group for group in groups if len({job.choices.get(group) for job in jobs}) > 1]
    files = [tuple(job.choices.get(group, "") for group in groups) for job in jobs]
    peers: defaultdict[tuple[str, ...], list[Job]] = defaultdict(list)
    for job, chosen in zip(jobs, files, strict=True):
        peers[chosen].append(job)

    def is_column(key: str) -> bool:
        among = peers.values() if key.partition(".")[0] in groups else [jobs]
        return key == K_SHOT or any(_varied(some, key) for some in among)

    keys = sorted(filter(is_column, {key for job in jobs for key in job.settings if not _NO_SETTING.search(key)}))
    entries = [_entry_label(job, peers[chosen]) for job, chosen in zip(jobs, files, strict=True)]
    labels = []
    for job, chosen, entry in zip(jobs, files, entries, strict=True):
        label = dict(zip(groups, chosen, strict=True)) | {key: job.settings.get(key, "") for key in keys}
        if any(entries):
            label["data"] = f"{label.get('data', '')} {entry}".strip()
        labels.append(label)
    return labels


def _decides_result(key: str) -> bool:
    """A key of the user's own may, through what refers to it."""
    path = tuple(key.split("."))
    return path[0] not in CONFIG_KEYS or rule_of(path).decides_result


def _each_once(jobs: Sequence[Job]) -> list[Job]:
    """Of jobs with the same settings, the last.

    Settings that decide no result, such as `data.num_workers`, are left out unless they alone tell two jobs apart.
    """
    distinct = list({frozenset(job.settings.items()): job for job in jobs}.values())
    deciding = [{key: value for key, value in job.settings.items() if _decides_result(key)} for job in distinct]
    if len({frozenset(settings.items()) for settings in deciding}) < len(distinct):
        return distinct
    return [replace(job, settings=settings) for job, settings in zip(distinct, deciding, strict=True)]


def summarise(jobs: Sequence[Job]) -> list[Summary]:
    done = _each_once([job for job in jobs if job.scores is not None])
    values = defaultdict(list)
    for job, settings in zip(done, _labels(done), strict=True):
        scores = {name: value for name, value in (job.scores or {}).items() if value is not None}
        stage = "test" if any(name.startswith("test/") for name in scores) else "val"
        for name, value in scores.items():
            own_stage, entry, metric, part = (*name.split("/", 3), "all", "all")[:4]
            if name == f"{own_stage}/{entry}/{metric}/all":  # A group of that name is not the whole entry.
                part = "'all'"
            if own_stage == stage and name.count("/") > 1 and metric not in _NO_SCORE:
                values[tuple(settings.items()), entry, metric, part].append(value)
    summaries = []
    for (pairs, entry, metric, part), found in values.items():
        count = len(found)
        margin = t_quantile(count - 1) * statistics.stdev(found) / math.sqrt(count) if count > 1 else None
        summaries.append(Summary(dict(pairs), entry, metric, part, count, statistics.fmean(found), margin))
    return sorted(summaries, key=lambda s: (s.entry, s.metric, s.part, [(len(v), v) for v in s.settings.values()]))


def _names(summary: Summary) -> list[str]:
    return [*summary.settings.values(), summary.entry, summary.metric, summary.part]


def write_csv(table: Output, header: Sequence[str], summaries: Sequence[Summary]) -> None:
    with table.writing() as draft, open(draft, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*map(inert, header), "seeds", "mean", "ci95"])
        writer.writerows([*map(inert, _names(item)), item.seeds, item.mean, item.margin] for item in summaries)


def _shots(summary: Summary) -> int:
    return int(summary.settings[K_SHOT])


def write_plot(plot: Output, summaries: Sequence[Summary]) -> None:
    """A panel per entry and metric, and in it a line per part and other setting."""
    from matplotlib.figure import Figure

    panels = [list(items) for _, items in groupby(summaries, lambda item: (item.entry, item.metric))]
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4 * columns, 3.2 * rows), layout="constrained")
    for number, items in enumerate(panels, 1):
        axes, lines = figure.add_subplot(rows, columns, number), dict[str, list[Summary]]()
        is_crowded = len({item.part for item in items}) > _MOST_PARTS
        for item in sorted((item for item in items if item.part in _MAIN_PARTS or not is_crowded), key=_shots):
            others = [value for key, value in item.settings.items() if key != K_SHOT]
            lines.setdefault(", ".join([item.part, *others]), []).append(item)
        for label, line in lines.items():
            means, margins = [item.mean for item in line], [item.margin or 0 for item in line]
            axes.errorbar(
                list(map(_shots, line)), means, margins, marker="o", capsize=3, label=label.replace("$", r"\$")
            )
        axes.set(title=f"{items[0].entry}: {items[0].metric}", xlabel="k", xticks=sorted(set(map(_shots, items))))
        axes.legend(fontsize="small")
    with plot.writing() as draft:
        figure.savefig(draft, format="png", dpi=110)


def report(sweep: Path) -> None:
    jobs = read_jobs(sweep)
    for job in jobs:
        if job.scores is None:
            show(f"Failed, and left out: {job.folder}: {job.cause}")
    summaries = summarise(jobs)
    if not summaries:
        raise DataError(f"{sweep}: no job finished with val or test scores.")
    by_k = [item for item in summaries if item.settings.get(K_SHOT, "").isdecimal()]
    table = Output(sweep / "report.csv", "lit-mm report", _IS_TABLE, _MOVE_IT)
    plot = Output(sweep / "report.png", "lit-mm report", _IS_PLOT, _MOVE_IT) if by_k else None
    header = [*(key.removeprefix("data.fewshot.") for key in summaries[0].settings), "entry", "metric", "part"]
    rows = [[*_names(s), s.seeds, f"{s.mean:.4f}", "" if s.margin is None else f"± {s.margin:.4f}"] for s in summaries]
    show_table("Mean over seeds", [*header, "seeds", "mean", "95% interval"], rows, text_columns=len(header))
    write_csv(table, header, summaries)
    show(f"Wrote {table.path}")
    if plot:
        write_plot(plot, by_k)
        show(f"Wrote {plot.path}")

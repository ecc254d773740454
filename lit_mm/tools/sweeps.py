"""The jobs of a sweep, grouped by their settings, with each score's mean and interval over the seeds."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from lit_mm.errors import ConfigError

K_SHOT = "data.fewshot.k_shot"
_UNFINISHED = ".unfinished.json"
_NO_SETTING = re.compile(r"(^|\.)seed$|^run_dir$|^mode$|^data\.(train|val|test|predict)(\.|$)")
_ENTRY = re.compile(r"data\.(train|val|test)\.")
_NO_SCORE = ("samples", "bad_samples", "truncated", "reached_max_new_tokens", "unparsed")


@dataclass(frozen=True)
class Job:
    folder: Path
    settings: dict[str, str]
    scores: dict[str, float] | None
    """None if it did not finish."""
    choices: dict[str, str]
    """The file of each config group. Empty for a run of release 0.1.0."""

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
    settings = dict(_flat(config))
    # The seeds of a few-shot sweep may each start from their own base run.
    settings.pop("init_from", None)
    ended = not any((folder / name).exists() for name in ("error.txt", _UNFINISHED))
    return Job(folder, settings, scores if ended else None, choices)


def read_jobs(sweep: Path) -> list[Job]:
    folders = {file.parent for name in ("config.yaml", "error.txt") for file in sweep.rglob(name)}
    folders = {folder for folder in folders if "earlier_runs" not in folder.relative_to(sweep).parts}
    if not folders:
        raise ConfigError(f"{sweep} holds no runs. Give the run_dir of a sweep.")
    return [_job(folder) for folder in sorted(folders, key=lambda path: (len(str(path)), str(path)))]


def t_quantile(freedom: int) -> float:
    """The t that Student's distribution exceeds in size with a chance of 5%, by bisection on its closed form."""

    def within(t: float) -> float:
        angle, odd = math.atan(t / math.sqrt(freedom)), freedom % 2
        term, total = math.cos(angle) ** odd, 0.0
        for n in range(odd, freedom - 1, 2):
            total, term = total + term, term * math.cos(angle) ** 2 * (n + 1) / (n + 2)
        return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total

    low, high = 1.0, 13.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < 0.95 else (low, middle)
    return low


def _varied(jobs: Sequence[Job], key: str) -> bool:
    return len({job.settings.get(key) for job in jobs}) > 1


def _file_name(path: str, others: Collection[str]) -> str:
    """The shortest end of `path` that none of the other paths has."""
    parts = PurePosixPath(path).parts
    for count in range(1, len(parts)):
        if all(PurePosixPath(other).parts[-count:] != parts[-count:] for other in others if other != path):
            return "/".join(parts[-count:])
    return path


def _entry_label(job: Job, peers: Sequence[Job], short_paths: bool) -> str:
    """What sets a job's entries apart from those of its peers."""
    own = {key: value for key, value in sorted(job.settings.items()) if _ENTRY.match(key) and _varied(peers, key)}
    for key in own:
        if short_paths and key.endswith(".path"):
            own[key] = _file_name(own[key], {peer.settings[key] for peer in peers if key in peer.settings})
    return " ".join(f"{key.removeprefix('data.')}={value}" for key, value in own.items())


def _labels(jobs: Sequence[Job]) -> list[dict[str, str]]:
    """Each job's columns. Jobs with the same columns are seeds of one experiment.

    A config group whose file varies is a column, and stands for those of its keys that the file decides.
    """
    recorded = all(job.choices for job in jobs)
    groups = sorted({group for job in jobs for group in job.choices}) if recorded else []
    groups = [group for group in groups if len({job.choices.get(group) for job in jobs}) > 1]
    files = [tuple(job.choices.get(group, "") for group in groups) for job in jobs]
    peers: defaultdict[tuple[str, ...], list[Job]] = defaultdict(list)
    for job, chosen in zip(jobs, files, strict=True):
        peers[chosen].append(job)

    def is_column(key: str) -> bool:
        among = peers.values() if key.partition(".")[0] in groups else [jobs]
        return key == K_SHOT or any(_varied(some, key) for some in among)

    keys = sorted(filter(is_column, {key for job in jobs for key in job.settings if not _NO_SETTING.search(key)}))
    entries = [_entry_label(job, peers[chosen], recorded) for job, chosen in zip(jobs, files, strict=True)]
    labels = []
    for job, chosen, entry in zip(jobs, files, entries, strict=True):
        label = dict(zip(groups, chosen, strict=True)) | {key: job.settings.get(key, "") for key in keys}
        if any(entries):
            label["data"] = f"{label.get('data', '')} {entry}".strip()
        labels.append(label)
    return labels


def summarise(jobs: Sequence[Job]) -> list[Summary]:
    done = [job for job in jobs if job.scores is not None]
    values = defaultdict(list)
    for job, settings in zip(done, _labels(done), strict=True):
        scores = {name: value for name, value in (job.scores or {}).items() if value is not None}
        stage = "test" if any(name.startswith("test/") for name in scores) else "val"
        for name, value in scores.items():
            own_stage, entry, metric, part = (*name.split("/", 3), "all", "all")[:4]
            if own_stage == stage and name.count("/") > 1 and metric not in _NO_SCORE:
                values[tuple(settings.items()), entry, metric, part].append(value)
    summaries = []
    for (pairs, entry, metric, part), found in values.items():
        count = len(found)
        margin = t_quantile(count - 1) * statistics.stdev(found) / math.sqrt(count) if count > 1 else None
        summaries.append(Summary(dict(pairs), entry, metric, part, count, statistics.fmean(found), margin))
    return sorted(summaries, key=lambda s: (s.entry, s.metric, s.part, [(len(v), v) for v in s.settings.values()]))

"""Compare two runs entry by entry: each score's difference, and the samples that changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

from lit_mm.errors import ConfigError, unknown
from lit_mm.metrics import METRICS
from lit_mm.runtime.console import short_path
from lit_mm.tools.compare.intervals import Draws, interval
from lit_mm.tools.compare.lines import Line, Pair, paired, prediction_files, read_lines
from lit_mm.tools.compare.scores import drawn_scores
from lit_mm.tools.review.records import Comparison, Difference, ReviewedEntry, ReviewedSample, ShownBox, worst_if_nan

_HIGHER_IS_BETTER = {
    "cider": True,
    **{name: metric.higher_is_better for name, metric in METRICS.items()},
    **dict.fromkeys(("map_50", "valid_json", "reward_accuracy", "reward_margin"), True),
    **dict.fromkeys(("log_prob_accuracy", "token_log_prob_accuracy"), True),
    "loss": False,
}
"""The first of these that an entry has ranks its samples. One caption's BLEU is mostly 0, so CIDEr comes before it."""


def compare(first: Path, second: Path, label: str | None = None, by: str | None = None) -> Comparison:
    """Of two runs' folders, or of two files of predictions. `by` names the score that ranks the samples."""
    notes: list[str] = []
    entries, differences, refusals = [], list[Difference](), []
    for own_label, files in _shared_files(first, second, label, notes).items():
        lines = [read_lines(file) for file in files]
        pairs, left_out = paired(*lines)
        causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items())
        if not pairs:
            refusals.append(f"{own_label}: the runs have no scored sample in common" + f" ({causes})" * bool(causes))
            continue
        notes.append(_description(own_label, pairs, causes))
        names = _shared_scores(own_label, pairs, notes)
        differences += _differences(own_label, pairs, names)
        if names:
            entries.append(_changed_samples(own_label, pairs, by if by in names else names[0]))
    if not differences:
        fix = "Score both on the same val or test data."
        raise ConfigError(f"{'; '.join(refusals) or 'the runs have no score in common'}. {fix}")
    if by and by not in (entry.ranked_by for entry in entries):
        raise unknown("score", by, {one.score for one in differences if "/" not in one.score})
    notes += [f"{refusal}." for refusal in refusals]
    return Comparison((short_path(first), short_path(second)), tuple(entries), tuple(differences), tuple(notes))


def _shared_files(first: Path, second: Path, label: str | None, notes: list[str]) -> dict[str, tuple[Path, Path]]:
    if first.is_file() and second.is_file():
        stage = "val" if second.parent.name in ("val", "val_best") else "test"
        return {f"{stage}.{second.stem}": (first, second)}
    ours, theirs = prediction_files(first), prediction_files(second)
    shared = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    if not shared:
        raise ConfigError(
            f"the runs have no entry in common: {first} has {', '.join(ours)}, and {second} has {', '.join(theirs)}. "
            "To compare entries of different names, give their two files in predictions/."
        )
    if label and label not in shared:
        raise unknown("entry of both runs", label, shared)
    if not label and (lone := sorted(ours.keys() ^ theirs)):
        notes.append(f"Only one of the runs has {', '.join(lone)}.")
    return {label: shared[label]} if label else shared


def _description(label: str, pairs: Sequence[Pair], causes: str) -> str:
    steps = " and ".join(
        f"{side} at step {line.step:,}" for side, line in zip("AB", pairs[0], strict=True) if line.step is not None
    )
    images = len({line.image for line, _ in pairs})
    counts = f"{len(pairs):,} shared sample{'s' * (len(pairs) > 1)}" + f" of {images:,} images" * (images < len(pairs))
    return f"{label}: {counts}" + f", {steps}" * bool(steps) + "." + f" Left out: {causes}." * bool(causes)


def _shared_scores(label: str, pairs: Sequence[Pair], notes: list[str]) -> list[str]:
    """In the order of `_HIGHER_IS_BETTER`, and then the others."""
    ours, theirs = ({name for line in lines for name in line.scores} for lines in zip(*pairs, strict=True))
    if lone := sorted(ours ^ theirs):
        notes.append(f"{label}: only one of the runs has {', '.join(lone)}.")
    if any(
        one.scoring["loss"] != other.scoring["loss"] or one.target.answers != other.target.answers
        for one, other in pairs
    ):
        notes.append(f"{label}: the losses are not compared, as the runs write the answers in different tokens.")
        ours.remove("loss")
    return [name for name in dict.fromkeys([*_HIGHER_IS_BETTER, *sorted(ours)]) if name in ours & theirs]


def _differences(label: str, pairs: Sequence[Pair], names: Sequence[str]) -> Iterator[Difference]:
    """Of the whole entry with its categories and fields, and then of each `report_by` group."""
    whole = list(_of_all(label, pairs, names))
    yield from whole
    groups = defaultdict(list)
    for pair in pairs:
        for group in pair[1].target.groups:
            groups[group].append(pair)
    prefix = "group=" if any(one.score.partition("/")[2] in groups for one in whole if "/" in one.score) else ""
    for group, own in sorted(groups.items()):
        found = _of_all(label, own, [name for name in names if any(name in line.scores for line, _ in own)])
        yield from (replace(one, score=f"{one.score}/{prefix}{group}") for one in found if "/" not in one.score)


def _of_all(label: str, pairs: Sequence[Pair], names: Sequence[str]) -> Iterator[Difference]:
    draws, map_options = Draws.of([line.image for line, _ in pairs]), pairs[0][1].scoring.get("map")
    ours, theirs = (drawn_scores(lines, names, draws, map_options) for lines in zip(*pairs, strict=True))
    for name in (name for name in ours if name in theirs):
        ends = interval(ours[name], theirs[name], draws.images)
        clear_change = 0.0 if ends is None or ends[0] <= 0 <= ends[1] else ends[0]
        values = float(ours[name].values[0]), float(theirs[name].values[0])
        yield Difference(label, name, *values, ends, _verdict(name, clear_change))


def _verdict(score: str, change: float) -> str:
    """Empty for no change. Of a metric of the user's own, it is not known which way is better."""
    words = {True: ("worse", "better"), False: ("better", "worse"), None: ("lower", "higher")}
    return words[_HIGHER_IS_BETTER.get(score.partition("/")[0])][change > 0] if change else ""


def _changed_samples(label: str, pairs: Sequence[Pair], by: str) -> ReviewedEntry:
    """Those that got worse and better take turns, from the largest change down. The loss settles ties."""

    def change(pair: Pair, name: str) -> float:
        first, second = (worst_if_nan(line.scores.get(name, 0.0)) for line in pair)
        return 0.0 if first == second else second - first

    changed = [pair for pair in pairs if change(pair, by)]
    changed.sort(key=lambda pair: (-abs(change(pair, by)), -abs(change(pair, "loss"))))
    ways = ([pair for pair in changed if (change(pair, by) > 0) == rose] for rose in (False, True))
    samples = tuple(
        replace(_shown(pair[1]), earlier=_shown(pair[0]), verdict=_verdict(by, change(pair, by)))
        for pair in filter(None, chain(*zip_longest(*ways)))
    )
    stage, _, name = label.partition(".")
    is_reading = bool({"cer", "wer", "field_f1"} & pairs[0][1].scores.keys())
    return ReviewedEntry(stage, name, "", samples, by, compares_characters=is_reading)


def _shown(line: Line) -> ReviewedSample:
    target = line.target
    sample = ReviewedSample(
        target.key,
        badness=0.0,
        prompt=target.prompt,
        truths=tuple(answer.text for answer in target.answers),
        rejected=target.rejected,
        loss=line.scores["loss"],
        scores={name: value for name, value in line.scores.items() if name != "loss"},
        categories=tuple(sorted({item.category for item in target.objects if not item.ignored} - {""})),
        group=target.group,
        images=target.images,
        true_boxes=tuple(
            ShownBox(item.category, item.box, item.quad, item.ignored) for item in target.objects if item.box
        ),
    )
    return sample.answered(line.prediction, only_sure=not target.prompt) if line.prediction else sample

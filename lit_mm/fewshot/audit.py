"""The leakage audit: what a phase uses of each category, and what could make its scores untrue."""

from typing import NamedTuple

import numpy as np

from lit_mm.errors import StorageError
from lit_mm.fewshot.copies import ADVICE, OutOfTime, Use, find_near_copies
from lit_mm.fewshot.study import Study
from lit_mm.runtime.console import show, show_table

HEADER = ("category", "side", "images", "instances", "short of k", "references")
_FATE = {
    "drop_annotation": "their annotations were dropped",
    "drop_image": "those images were dropped",
    "black_out": "they were painted black",
}


class Audit(NamedTuple):
    title: str
    rows: list[list[object]]
    notes: list[str]

    def show(self) -> None:
        show_table(self.title, HEADER, self.rows, text_columns=2)
        show("\n".join(self.notes))


def _used(study: Study, category: str, rows: list[np.ndarray]) -> tuple[int, int]:
    """Images and instances that training sees."""
    if study.config.phase == "novel":
        shots = study.shots.get(category, [])
        return len(shots), sum(len(shot.instances) for shot in shots)
    if category in study.novel:
        return 0, 0
    seen = [
        (found := pool.row[pool.instances(category)])[np.isin(found, kept, kind="table")]
        for pool, kept in zip(study.pools, rows, strict=True)
    ]
    return sum(len(np.unique(found)) for found in seen), sum(map(len, seen))


def _roles(study: Study, use: Use) -> str:
    """A near copy can be a shot only if a manifest lists it, or if its entry keeps the overlap."""
    pool = study.pools.index(use.pool)
    shot_of = [name for name, shots in study.shots.items() if any(shot[:2] == (pool, use.row) for shot in shots)]
    return f" (a shot of {', '.join(shot_of)})" if shot_of else ""


def _near_copies(study: Study) -> list[str]:
    seconds = study.config.near_copy_seconds
    if not seconds:
        return ["Near copies of val and test images were not looked for, as near_copy_seconds is 0."]
    try:
        found = find_near_copies(study.pools, study.testing, [ours for ours, _ in study.twins], seconds)
    except OutOfTime as progress:
        return [
            f"The search for near copies of val and test images stopped after {seconds} s, {progress}. The next run "
            "goes on from there. To finish it now, run `lit-mm check` or raise near_copy_seconds; 0 turns it off."
        ]
    except StorageError as error:
        return [f"The search for near copies of val and test images failed: {error}"]
    count = len({ours.image for ours, _ in found.pairs})
    notes = [f"{count:,} more are near copies of val or test images: re-encoded, resized, flipped or turned."]
    if count:
        notes[0] += f" They can be references. {ADVICE} `lit-mm check --json FILE` lists all."
    shots = {(study.pools[shot.pool], shot.row) for shots in study.shots.values() for shot in shots}
    shots_first = sorted(found.pairs, key=lambda pair: (pair[0].pool, pair[0].row) not in shots)
    notes += [f"  {ours} ~ {theirs}{_roles(study, ours)}" for ours, theirs in shots_first[:5]]
    return [*notes, *filter(None, [found.passed_over])]


def audit(study: Study) -> Audit:
    config, references = study.config, study.references
    kept = [study.training(number).rows for number in range(len(study.pools))]
    rows: list[list[object]] = []
    for side, names in (("novel", study.novel), ("base", study.base)):
        counts = [
            [
                *_used(study, name, kept),
                max(0, config.k_shot - study.shot_count(name)) * (name in study.shots),
                len(references.get(name, ())),
            ]
            for name in names
        ]
        if side == "base" and len(names) > 12:
            names, counts = (f"{len(names)} others, summed",), [np.sum(counts, axis=0).tolist()]
        rows += [[name, side, *found] for name, found in zip(names, counts, strict=True)]
    notes = []
    if config.phase == "base":
        found = [[pool.row[pool.instances(name, ignored_too=True)] for name in study.novel] for pool in study.pools]
        beside = [
            (at := np.concatenate([np.zeros(0, int), *of]))[pool.holding(study.base)[at]]
            for pool, of in zip(study.pools, found, strict=True)
        ]
        images = sum(len(np.unique(at)) for at in beside)
        alone = sum(int((pool.holding(study.novel) & ~pool.holding(study.base)).sum()) for pool in study.pools)
        notes.append(
            f"{sum(map(len, beside)):,} novel instances lie in {images:,} base images: {_FATE[config.novel_in_base]}."
        )
        notes.append(f"{alone:,} images hold novel objects and no base object, and were dropped.")
    if lone := [name for name, found in references.items() if (found.images == found.images[0]).all()]:
        notes.append(
            f"{len(lone)} categories have references in one image only, which is then its own example: "
            f"{', '.join(lone[:12])}."
        )
    notes.append(
        f"{len(study.twins):,} training images are also val or test images, by their bytes; none is a reference."
    )
    notes += [f"  {ours}" + (f" = {theirs}" if ours != theirs else "") for ours, theirs in study.twins[:5]]
    notes += _near_copies(study)
    shots = f", {config.k_shot} {config.unit}s per category, seed {config.seed}" if config.phase == "novel" else ""
    return Audit(f"Few-shot audit: {config.phase} phase{shots}", rows, notes)

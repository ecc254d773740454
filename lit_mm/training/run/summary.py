"""What a run prints at its end: each entry's headline score, where the rest is, and what to run next."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from lit_mm.errors import BadSample
from lit_mm.models.recipes import RECIPES
from lit_mm.pipeline.datasets import Dataset
from lit_mm.pipeline.hyperparameters import foreign_classes
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.runtime import components
from lit_mm.runtime.console import command_line, short_path, show, show_table
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import traits_of
from lit_mm.training.config.settings import Settings

Scores = Mapping[str, float]

_TROUBLES = {
    "bad": "{:,} bad (see skipped.jsonl)",
    "bad_samples": "{:,} bad (see skipped.jsonl)",
    "truncated": "{:,} shortened to max_length",
    "reached_max_new_tokens": "{:.1%} of the answers were cut off at max_new_tokens",
    "unparsed": "{:.1%} of the answers could not be read as boxes",
    "looped": "{:.1%} of the answers looped, and their repeated boxes count once",
}
_NO_HEADLINE = ("loss", "samples", *_TROUBLES)
_MOST_PARTS = 100
_MANY_ANSWERS = 0.05
_CROWDED = 10
"""From this many objects in the average image on, a language model is apt to loop."""
_COUNTED_IMAGES = 100


def show_summary(
    results: Scores, pipeline: Pipeline, settings: Settings, checkpoint: str | None, best_score: float | None
) -> None:
    """`checkpoint` is the one that the test entries were scored with, and `best_score` the one that chose best.ckpt."""
    entries = [entry for named in pipeline.entries.values() for entry in named.values()]
    scored = [entry for entry in entries if entry.dataset.stage != "train" and _scores(results, entry)]
    if scored:
        rows = [row for entry in scored for row in _rows(results, entry, settings)]
        title = _title(results, scored, settings, checkpoint)
        show_table(title, ["entry", "metric", "score", "loss", "samples"], rows, text_columns=2)
    if "train/loss" in results:
        samples = sum(_scores(results, entry).get("samples", 0) for entry in pipeline.entries["train"].values())
        show(f"Trained on {samples:,} sample{'s' * (samples != 1)}, to a training loss of {results['train/loss']:.3f}.")
    monitor = settings.checkpoint.monitor
    if best_score is not None and monitor in results and not math.isclose(best_score, results[monitor], rel_tol=1e-5):
        show(f"best.ckpt is from an earlier validation, whose {monitor} was {best_score:.3f}.")
    if not scored:
        show("Nothing was scored. data.holdout=0.1 keeps a tenth of a dataset for validation.")
    for entry in entries:
        scores = _scores(results, entry)
        if troubles := [text.format(scores[name]) for name, text in _TROUBLES.items() if scores.get(name)]:
            show(f"{entry.dataset.label}: {'; '.join(troubles)}.")
    if not settings.has_detector and (reason := next(_reasons_for_a_detector(results, entries), None)):
        show(f"{reason}. model=detector finds all objects at once, and needs no text: see docs/how-to/detection.md.")
    folder = Path(settings.run_dir)
    show(f"The run is in {short_path(folder)}\nThere, {_contents(folder, scored)}.")
    if settings.trains and checkpoint:
        show("\nWhat to run next:")
        for purpose, words in _next_commands(pipeline, settings, checkpoint):
            show(f"  # {purpose}\n  {command_line(*words)}")


def _reasons_for_a_detector(results: Scores, entries: list[OpenEntry]) -> Iterator[str]:
    for entry in (entry for entry in entries if entry.producer.setup.traits.finds_objects):
        scores, label = _scores(results, entry), entry.dataset.label
        if entry.dataset.stage != "predict" and (count := _objects_per_image(entry)) >= _CROWDED:
            yield f"The scenes of {label} are crowded, with about {count:.0f} objects each"
        if scores.get("looped", 0) >= _MANY_ANSWERS:
            yield f"The model loops on {label}"
        if scores.get("unparsed", 0) >= _MANY_ANSWERS:
            yield f"The model's answers on {label} are often not boxes"


def _objects_per_image(entry: OpenEntry) -> float:
    """Of those that an answer may have to list, in images from all over the entry."""
    dataset, counts = entry.dataset, []
    asked = set(getattr(entry.producer.setup.task, "categories", dataset.categories))
    for number in range(0, len(dataset), len(dataset) // _COUNTED_IMAGES + 1):
        with suppress(BadSample):
            counts.append(sum(item.category in asked and not item.ignored for item in dataset[number].objects))
    return sum(counts) / max(1, len(counts))


def _contents(folder: Path, scored: list[OpenEntry]) -> str:
    has_answers = bool(scored) and (folder / "predictions").is_dir()
    if any(entry.dataset.stage != "predict" for entry in scored):
        return "metrics.json has every score" + ", and predictions/ each answer" * has_answers
    return "predictions/ has each answer" if has_answers else "metrics.json has these figures"


def _scores(results: Scores, entry: OpenEntry, stage: str | None = None) -> Scores:
    start = f"{stage or entry.dataset.stage}/{entry.dataset.name}/"
    return {key.removeprefix(start): value for key, value in results.items() if key.startswith(start)}


def _title(results: Scores, scored: list[OpenEntry], settings: Settings, checkpoint: str | None) -> str:
    stages = {entry.dataset.stage for entry in scored}
    notes = ["before -> after training"] if any(key.startswith("before/") for key in results) else []
    if settings.trains and stages == {"val", "test"} and checkpoint:
        notes.append(f"val as last scored, test with {Path(checkpoint).name}")
    return "Results" + (f" ({'; '.join(notes)})" if notes else "")


def _rows(results: Scores, entry: OpenEntry, settings: Settings) -> Iterator[list[str]]:
    """The entry's headline, and under it the scores of its categories and groups."""
    scores = _scores(results, entry)
    before = _scores(results, entry, "before") if entry.dataset.stage == "val" else {}

    def cell(name: str) -> str:
        return " -> ".join(f"{known[name]:.3f}" for known in (before, scores) if name in known)

    headline = _headline(scores, entry, settings)
    yield [entry.dataset.label, headline, cell(headline), cell("loss"), f"{scores.get('samples', 0):,}"]
    details = [name for name in _details(scores, headline.partition("/")[0] or "loss") if name != headline]
    for name in details[:_MOST_PARTS]:
        part = name.partition("/")[2]
        samples = scores.get(f"samples/{part}")
        yield ["", name, cell(name), cell(f"loss/{part}"), "" if samples is None else f"{samples:,}"]
    if more := len(details[_MOST_PARTS:]):
        yield ["", f"and {more:,} more", "", "", ""]


def _details(scores: Scores, metric: str) -> list[str]:
    """The names of the metric's score in each group, of the rate of valid JSON, and of each category's AP."""
    groups = [name.removeprefix("samples/") for name in scores if name.startswith("samples/")]
    aps = [name for name in scores if name.partition("/")[0] == "map_50" and name.partition("/")[2] not in groups]
    return [name for name in (*(f"{metric}/{group}" for group in groups), "valid_json", *aps) if name in scores]


def _headline(scores: Scores, entry: OpenEntry, settings: Settings) -> str:
    """The score that chooses best.ckpt, else the entry's first metric, for the novel categories if they are trained."""
    watched = settings.checkpoint.monitor.removeprefix(f"val/{entry.dataset.name}/")
    metrics = [components.name_of(spec).rpartition(".")[2] for spec in entry.metrics]
    names = (name for name in (watched, *metrics, *scores) if name in scores)
    name = next((name for name in names if name.partition("/")[0] not in _NO_HEADLINE), "")
    is_novel_phase = (settings.data.get("fewshot") or {}).get("phase") == "novel"
    return f"{name}/novel" if is_novel_phase and f"{name}/novel" in scores else name


def _next_commands(pipeline: Pipeline, settings: Settings, checkpoint: str) -> Iterator[tuple[str, list[str]]]:
    folder, weights = Path(settings.run_dir), short_path(checkpoint)
    trust = ["--trust"] if _names_own_classes(settings) else []
    can_review = (folder / "checkpoints" / "last.ckpt").is_file()  # A resume with no step left saves none.
    if can_review and (pipeline.entries["val"] or pipeline.entries["test"]):
        yield "See the worst answers", ["review", short_path(folder), *trust]
    elif can_review:
        entry = f"train.{next(iter(pipeline.entries['train']))}"
        yield "Find labels that may be wrong", ["review", short_path(folder), "--entry", entry, *trust]
    if not settings.has_detector:
        yield "Ask the model", ["chat", weights, *_chat_flags(pipeline), *trust]
    yield "Save it for transformers", ["export", weights, _new_folder(folder / "export"), *trust]
    # After `init_from` the base may differ from the published one, which an adapter cannot carry.
    if settings.model.get("lora_rank") and settings.model["kind"] == "pretrained" and not settings.init_from:
        yield "Or only its adapter, for peft", ["export", weights, _new_folder(folder / "adapter"), "--adapter", *trust]


def _names_own_classes(settings: Settings) -> bool:
    in_data = any(True for key, value in settings.data.items() for _ in foreign_classes(key, value))
    return in_data or not components.is_ours(components.name_of(settings.model["kind"]), RECIPES)


def _chat_flags(pipeline: Pipeline) -> list[str]:
    """An image, if possible one that was not trained on, and its task if that frames images in a way of its own."""
    datasets = [dataset for stage in ("test", "val", "train") for dataset in pipeline.datasets[stage].values()]
    dataset = next(filter(_image_file, datasets), datasets[-1])
    image, task = _image_file(dataset), components.name_of(dataset.task)
    has_own_framing = task in TASKS and traits_of(TASKS[task]).framing
    return [*(["--image", short_path(image)] if image else []), *(["--task", task] if has_own_framing else [])]


def _image_file(dataset: Dataset) -> str | None:
    """One of its first sample that is a file of its own."""
    images = dataset.index[int(dataset.rows[0])].images if len(dataset) else ()
    paths = (image.path for image in images if image.span is None and image.frame is None)
    return next(filter(os.path.isfile, paths), None)


def _new_folder(wanted: Path) -> str:
    numbered = (wanted.with_name(f"{wanted.name}_{number}") for number in itertools.count(2))
    return short_path(next(folder for folder in itertools.chain([wanted], numbered) if not folder.exists()))

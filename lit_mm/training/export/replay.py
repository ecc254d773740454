"""Ask an export some of its run's val samples through plain transformers, and compare with the run's own answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_mm.batches.boxes import SURE
from lit_mm.conversation import Picture
from lit_mm.errors import BadSample, ConfigError
from lit_mm.models.detector_pass import detections
from lit_mm.models.recipes import fit_vocabulary, processor_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.hyperparameters import foreign_classes
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.pipeline.worker_batches import evaluation_batch
from lit_mm.results import Prediction
from lit_mm.samples import ImageRef
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.checkpoint.restoring import restore, restore_detector
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.vision.drawing import upright

_LOOKED_AT = 100
"""The samples of an entry among which those are sought that a `pipeline` can be asked."""
_CONFIDENCE_GAP, _CORNER_GAP = 0.02, 0.01
"""By how much boxes that agree may differ; the corners as a share of the longer side, beyond a pixel of rounding."""
_PLAIN_FILES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


@dataclass(frozen=True)
class _Question:
    entry: OpenEntry
    batch: Any
    """The sample as the run's evaluation has it."""
    given: Any
    """What a user would give the `pipeline`: a chat, or a detector's image."""


def replay(checkpoint: Checkpoint, folder: Path, count: int, trust: bool, base: Sequence[str]) -> dict[str, bool]:
    """By key, whether the export in `folder` agrees with the checkpoint on each of up to `count` samples."""
    data: dict[str, Any] = {**checkpoint.data, "predict": {}, "run_dir": None}
    for name in (name for key, value in data.items() for name in foreign_classes(key, value) if not trust):
        raise ConfigError(f"its data settings name the class {name!r}. If you trust it, pass --trust.")
    compare = _same_boxes if checkpoint.classes else _same_answers
    with torch.no_grad():
        return dict(compare(checkpoint, data, folder, count, trust, base))


def _same_answers(
    checkpoint: Checkpoint, data: dict[str, Any], folder: Path, count: int, trust: bool, base: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    restored = restore(checkpoint, trust, base)
    recipe, model = restored.recipe, restored.model.to(_device())
    pipeline, questions = _questions(checkpoint, data | {"processor": data["processor"] or processor_of(recipe)}, count)
    own = [
        Evaluation(pipeline, one.entry.dataset.stage).predictions(model, one.entry.dataset.name, one.batch)[0]
        for one in questions
    ]
    del restored, model  # Both models need not fit in memory.
    plain = _plain_pipeline("image-text-to-text", folder)
    for question, ours in zip(questions, own, strict=True):
        (target,), prompt = question.batch.targets, question.batch.prompts()[0][0].tolist()
        limit = question.entry.max_new_tokens
        ids = plain(question.given, return_tensors=True, max_new_tokens=limit)[0]["generated_token_ids"].tolist()
        text = pipeline.chat_format.read(ids[len(prompt) :], target).text
        # Evaluation ends an answer that loops, and a pipeline goes on.
        yield (
            target.key,
            ids[: len(prompt)] == prompt and (text.startswith(ours.text) if ours.looped else text == ours.text),
        )


def _same_boxes(
    checkpoint: Checkpoint, data: dict[str, Any], folder: Path, count: int, trust: bool, base: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    recipe, model = restore_detector(checkpoint, base)
    if recipe.reads_names:
        raise ConfigError("transformers' pipeline asks this model for one category at a time, so its scores differ.")
    _, questions = _questions(checkpoint, recipe.with_its_task(data), count)
    plain = _plain_pipeline("object-detection", folder)
    for question in questions:
        ((ours, _),), (target,) = detections(recipe, model.to(_device()), question.batch, False), question.batch.targets
        found = [item for item in plain(question.given, threshold=0.0) if item["label"] in target.categories]
        yield target.key, _boxes_agree(ours, found, target.original_size)


def _boxes_agree(ours: Prediction, found: list[dict[str, Any]], size: tuple[int, int]) -> bool:
    """Whether each sure box of either side, and at least its best, is among the other's."""
    own = [(item.category, score, item.box) for item, score in zip(ours.objects, ours.confidences, strict=True)]
    theirs = [(item["label"], item["score"], np.clip(list(item["box"].values()), 0, size * 2)) for item in found]

    def is_among(label: str, score: float, box: Any, others: Sequence[tuple[str, float, Any]]) -> bool:
        near = (other for name, own, other in others if name == label and abs(own - score) <= _CONFIDENCE_GAP)
        return any(np.abs(np.subtract(box, other)).max() <= 1 + _CORNER_GAP * max(size) for other in near)

    for boxes, others in ((own, theirs), (theirs, own)):
        least = min(SURE, max([_CONFIDENCE_GAP, *(score for _, score, _ in boxes)]))
        if not all(is_among(label, score, box, others) for label, score, box in boxes if score >= least):
            return False
    return True


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _plain_pipeline(kind: str, folder: Path) -> Any:
    """An adapter's folder is loaded as its README.md does it."""
    import transformers

    if not (folder / "adapter_config.json").exists():
        return transformers.pipeline(kind, str(folder), device=_device())  # type: ignore[call-overload]
    from peft import LoraConfig, PeftModel

    config, processor = LoraConfig.from_pretrained(str(folder)), transformers.AutoProcessor.from_pretrained(folder)
    base = transformers.AutoModelForImageTextToText.from_pretrained(
        config.base_model_name_or_path, revision=config.revision, dtype=torch.float32
    )
    base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model = PeftModel.from_pretrained(fit_vocabulary(base, processor.tokenizer), folder)
    return transformers.pipeline(kind, model, processor=processor, device=_device())  # type: ignore[call-overload]


def _questions(checkpoint: Checkpoint, data: dict[str, Any], count: int) -> tuple[Pipeline, list[_Question]]:
    """Of the val entries in turn, or else of the test entries."""
    pipeline = Pipeline.from_arguments(Arguments.parse(data), {**checkpoint.loader_state, "stream": None})
    entries = (pipeline.entries["val"] or pipeline.entries["test"]).values()
    in_turn = (one for turn in zip_longest(*map(_questions_of, entries)) for one in turn if one)
    if not (questions := list(islice(in_turn, count))):
        raise ConfigError("it has no val or test sample of only text and whole images.")
    return pipeline, questions


def _questions_of(entry: OpenEntry) -> Iterator[_Question]:
    for number in range(min(len(entry.visited), _LOOKED_AT)):
        try:
            planned = entry.producer.plan(entry.visited.visit(number))
            given = _chat(planned) if entry.producer.has_tokens else _whole_image(planned)
        except BadSample:
            continue
        batch: Any = None if given is None else evaluation_batch(entry, [number], 1)
        if batch is not None and batch.targets:
            yield _Question(entry, getattr(batch, "chosen", batch).to(_device()), given)


def _whole_image(planned: Any) -> Any:
    sample = planned.visit.sample
    return None if sample.window or sample.hidden else _image(sample.image)


def _chat(planned: Any) -> list[dict[str, Any]] | None:
    """None for a sample with clips, crops, windows, painted regions, tools, or boxes in its question."""
    planned = getattr(planned, "chosen", planned)
    if not hasattr(planned, "conversation") or planned.conversation.tools:
        return None
    chat, seen = [], iter(planned.plan.pictures)
    for turn in planned.conversation.turns[:-1]:
        content = []
        for part in turn.parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            elif isinstance(part, Picture) and part == Picture(part.image, keep=part.keep):
                content.append({"type": "image", "image": _image(next(seen).picture.image)})
            else:
                return None
        chat.append({"role": turn.role, "content": content})
    return chat


def _image(image: ImageRef) -> Any:
    """Its file, if transformers can open that by itself."""
    is_file = image.span is None and image.path.lower().endswith(_PLAIN_FILES) and Path(image.path).is_file()
    return image.path if is_file and not image.levels else upright(image)

"""Run all checks on one model, and print the results as a table."""

import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from lit_mm.batches.isolation import check_attention
from lit_mm.errors import ConfigError, check_choice, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.families.small_copy import random_model, shrunken
from lit_mm.models.recipes import fit_vocabulary, recipe_of
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.options import Options
from lit_mm.runtime.console import show, show_table
from lit_mm.tools.verify import input_checks, model_checks
from lit_mm.tools.verify.trial import Failed, Refused, Skipped, Trial
from lit_mm.training.config.settings import Settings

Status = Literal["passed", "failed", "refused", "skipped"]
_OF_THE_DATASETS = (*STAGES, "fewshot")
_OTHER_FAMILY = "Set data.family=generic, which calls the processor. If that fails too, register a family."


@dataclass(frozen=True)
class Check:
    claim: str
    run: Callable[[Trial], str]
    fix: str


CHECKS = {
    "ids": Check("ids equal the processor's", input_checks.ids, _OTHER_FAMILY),
    "labels": Check("labels are the answers", input_checks.labels, "Set data.template to another, such as chatml."),
    "pixels": Check(
        "pixels are near the processor's", input_checks.pixels, "Set data.exact_pixels=true, or data.family=generic."
    ),
    "inputs": Check("the other inputs equal the processor's", input_checks.other_inputs, _OTHER_FAMILY),
    "box": Check(
        "a painted box comes back where the model sees it",
        input_checks.box,
        "Set data.codec=plain. If that fails too, train no boxes, or register a family that knows the model's frame.",
    ),
    "causal": Check(
        "no token sees a later answer token",
        model_checks.causal,
        "No setting helps. Register a family whose inputs tell the model where an answer starts.",
    ),
    "batched": Check("batched equals alone", model_checks.batched, "Set data.batch_size=1 and data.pad_to=1."),
    "packed": Check(
        "packed equals alone", model_checks.packed, "Set data.packing=false; data.group_by_length keeps padding low."
    ),
    "stand_in": Check("a stand-in changes no loss", model_checks.stand_in, "Set trainer.devices=1."),
    "generation": Check(
        "batched generation equals single",
        model_checks.generation,
        "Set data.eval_batch_size=1. If generation differs from training, register a family.",
    ),
    # These come last, as they add the adapters and freeze weights.
    "fast": Check(
        "the fast path equals the plain one",
        model_checks.fast_path,
        "Set model.attention=sdpa and model.compile=false.",
    ),
    "gradients": Check(
        "every trainable weight gets a gradient",
        model_checks.gradients,
        "Add the weight's part to model.freeze, or set trainer.devices=1 if only some batches use it.",
    ),
}


@dataclass(frozen=True)
class Result:
    check: str
    """Its name in `CHECKS`."""
    status: Status
    detail: str
    """One line: what was measured, or what is wrong."""
    used: bool = True
    """Whether the settings depend on it."""

    @property
    def holds(self) -> bool:
        return self.status in ("passed", "skipped")


@dataclass(frozen=True)
class Report:
    family: str
    results: Mapping[str, Result]
    """By the check's name."""
    refused: Mapping[str, str]
    """The kinds of sample that a run would refuse for this model, with the cause. The checks left them out."""

    @property
    def faults(self) -> list[Result]:
        """What the settings use, and does not hold."""
        return [result for result in self.results.values() if result.used and not result.holds]


def verify(processor: Any, model: Any, *, tuning: Tuning | None = None, **options: Any) -> Report:
    """Check how `model` is fed. A model that lit_mm cannot serve raises `ConfigError`.

        report = verify(processor, config, packing=True)
        assert not report.faults

    Args:
        processor: As `Pipeline` takes it.
        model: A transformers config, of which a shrunken random copy is checked. Or a model, in float32 on the CPU,
            which is left as `tuning` prepares it for training.
        tuning: Which weights train. Default: all.
        options: Those of `Pipeline`.
    """
    built = isinstance(model, torch.nn.Module)
    config = model.config if built else model
    with tempfile.TemporaryDirectory(prefix="lit_mm_verify_") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the codec added")  # The model is resized here.
        trial = Trial(Path(folder), processor, config, options, tuning or Tuning())
        trial.model = fit_vocabulary(
            model if built else random_model(shrunken(config)), trial.pipeline.tokenizer
        ).eval()
        results = {
            name: Result(name, *_outcome(check, trial), used=name != "packed" or trial.packs)
            for name, check in CHECKS.items()
        }
    return Report(trial.family.name or type(trial.family).__name__, results, trial.refused)


def _outcome(check: Check, trial: Trial) -> tuple[Status, str]:
    try:
        return "passed", _one_line(check.run(trial))
    except Failed as fault:
        return "failed", _one_line(fault)
    except Refused as reason:
        return "refused", _one_line(reason)
    except Skipped as reason:
        return "skipped", _one_line(reason)
    except Exception as crash:  # A run would meet it too.
        return "failed", f"{type(crash).__name__}: {_one_line(crash)[:200]}"


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def verify_settings(settings: Settings, name: str, weights: bool) -> Report:
    """Verify the model of a run's settings, and print the report under the title `name`."""
    if settings.has_detector:
        raise ConfigError("verify checks how a language model is fed. For a detector, look at `lit-mm preview`.")
    model = dict(settings.model)
    if (attention := model.pop("attention", None)) not in (None, "varlen"):
        warn(f"model.attention={attention} is not checked. The checks use the model's default, on the CPU.")
    recipe, tuning = recipe_of(model)
    options = {key: value for key, value in settings.data.items() if key not in _OF_THE_DATASETS}
    processor, config = options.pop("processor", None) or recipe.processor, getattr(recipe, "config", None)
    for key in options:
        check_choice("data option", key, [item.name for item in fields(Options)])
    _warn_of_entries(settings)
    if options.get("packing") and attention:
        check_attention(ChatFormat(family_of(processor, config, options.get("family"))), attention)
    built = weights or config is None
    report = verify(processor, recipe.build() if built else config, tuning=tuning, **options)
    show_report(report, f"{name}, {'with its weights' if built else 'as a shrunken random copy'}")
    return report


def _warn_of_entries(settings: Settings) -> None:
    for stage in STAGES:
        for name, entry in (settings.data.get(stage) or {}).items():
            for key in ("template", "max_tiles"):
                if isinstance(entry, dict) and entry.get(key):
                    warn(f"{stage}.{name} has a {key} of its own, which is not checked. Pass data.{key}={entry[key]}.")


def show_report(report: Report, title: str) -> None:
    rows = [
        (CHECKS[name].claim, result.status if result.used or result.holds else "do not use", result.detail)
        for name, result in report.results.items()
    ]
    show_table(f"{title} (family {report.family})", ("check", "result", "detail"), rows, text_columns=3)
    for example, cause in report.refused.items():
        show(f"Refused for this model, and so not checked: {example}: {cause}")
    for fault in report.faults:
        show(f"Not true: {CHECKS[fault.check].claim}. {CHECKS[fault.check].fix}")
    if not report.faults:
        show("All that these settings use holds.")

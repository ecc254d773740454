"""Verify the model of a run's settings, and print the table."""

from dataclasses import fields

from lit_mm.batches.isolation import check_attention
from lit_mm.errors import unknown, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.recipes import recipe_of
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.options import Options
from lit_mm.runtime.console import show, show_table
from lit_mm.tools.verify.verify import CHECKS, Report, verify
from lit_mm.training.config.settings import Settings

_OF_THE_DATASETS = (*STAGES, "fewshot")


def verify_settings(settings: Settings, name: str, weights: bool) -> Report:
    model = dict(settings["model"])
    if (attention := model.pop("attention", None)) not in (None, "varlen"):
        warn(f"model.attention={attention} is not checked. The checks use the model's default, on the CPU.")
    recipe, tuning = recipe_of(model)
    options = {key: value for key, value in settings["data"].items() if key not in _OF_THE_DATASETS}
    processor, config = options.pop("processor", None) or recipe.processor, getattr(recipe, "config", None)
    known = [item.name for item in fields(Options)]
    for key in options:
        if key not in known:
            raise unknown("data option", key, known)
    _warn_of_entries(settings)
    if options.get("packing") and attention:
        check_attention(ChatFormat(family_of(processor, config, options.get("family"))), attention)
    built = weights or config is None
    report = verify(processor, recipe.build() if built else config, tuning=tuning, **options)
    show_report(report, f"{name}, {'with its weights' if built else 'as a shrunken random copy'}")
    return report


def _warn_of_entries(settings: Settings) -> None:
    for stage in STAGES:
        for name, entry in (settings["data"].get(stage) or {}).items():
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

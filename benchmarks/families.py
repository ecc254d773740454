"""Verify a small model of each architecture, and write the table of docs/models.md."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import architectures
from lit_mm.errors import ConfigError
from lit_mm.families.generic import Generic
from lit_mm.families.registry import family_of
from lit_mm.models.tuning import Tuning
from lit_mm.tools.verify.verify import verify
from tests.families.zoo import all_models

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
START, END = "<!-- families: start -->", "<!-- families: end -->"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


class Row(NamedTuple):
    architecture: str
    family: str
    result: str
    """`right`, `refused` or `WRONG`."""
    packing: str
    weights: str
    remark: str


def verified(processor: Any, model: Any, weights: str = "random", **options: Any) -> Row:
    """`model` is a config, or a model with its weights."""
    config = getattr(model, "config", model)
    try:
        family, report = family_of(processor, config), verify(processor, model, **options)
    except ConfigError as refusal:
        return Row(config.model_type, "", "refused", "", "", str(refusal))
    faults, packed = report.faults, report.results["packed"]
    remarks = [f"Refuses a sample with {example}." for example in report.refused]
    if isinstance(family, Generic) and family.change_of_frame:
        faults = [fault for fault in faults if fault.check != "box"]
        remarks.append(f"Fails the check of boxes, which get a warning: the processor {family.change_of_frame} images.")
    if packed.status == "failed" and family.packing_is_proven:
        faults.append(packed)
    remarks += [f"{fault.check}: {fault.detail}." for fault in faults]
    result, packing = "WRONG" if faults else "right", "allowed" if packed.holds else "refused"
    return Row(config.model_type, report.family, result, packing, weights, " ".join(remarks))


def table(found: list[Row]) -> str:
    """An architecture that ran in several forms counts once, with its worst result."""
    worst = {row.architecture: row.result for row in sorted(found, key=lambda row: row.result != "right")}
    counts = Counter(worst.values())
    lines = [
        f"Of {len(worst)} architectures on transformers {transformers.__version__}, {counts['right']} are right, "
        f"{counts['refused']} are refused, and {counts['WRONG']} are wrong.",
        "",
        line(Row._fields),
        "|---" * len(Row._fields) + "|",
        *map(line, sorted(set(found), key=lambda row: (row.result == "refused", row))),
    ]
    return "\n".join(lines)


def line(cells: tuple[str, ...]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def published() -> Row:
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    options = {"max_tiles": 1, "tuning": Tuning(freeze=["vision"])}
    return verified(transformers.AutoProcessor.from_pretrained(SMOLVLM2), model, f"published: {SMOLVLM2}", **options)


def sweep(weights: bool) -> bool:
    """Whether none is wrong."""
    transformers.logging.set_verbosity_error()
    found = []
    for make in {**architectures.MODELS, **all_models()}.values():
        row = verified(*make())
        print(line(row), flush=True)
        found.append(row)
    found += [published()] if weights else []
    page = PAGE.read_text(encoding="utf-8")
    before, after = page[: page.index(START)], page[page.index(END) :]
    PAGE.write_text(f"{before}{START}\n{table(found)}\n{after}", encoding="utf-8")
    return all(row.result != "WRONG" for row in found)

"""What the checks work on: the examples as a real pipeline encodes them, and a model to run them through."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_mm.batches.batch import Batch, Collator, Encoded
from lit_mm.batches.clips import form_of, is_native
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.registry import family_of
from lit_mm.families.small_copy import TOLERANCE, random_model, shrunken, states_of
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.tools.verify.examples import (
    EXAMPLES,
    FRAMES_TAKEN,
    ONE_IMAGE,
    VIDEO,
    Example,
    reference_inputs,
    write_box,
    write_chats,
)

_TILES_FOR_THE_MODEL = 4
"""Where the settings have no cap: enough for a grid, and few enough for a CPU."""
_LIGHT = 100_000_000
"""Weights."""


class Failed(Exception):
    """A check found a fault."""


class Refused(Exception):
    """lit_mm does not offer, for this model, what the check is about."""


class Skipped(Exception):
    """There is nothing to check."""


def require_same(gaps: Mapping[str, float], fault: str) -> str:
    """Fail if one of the `gaps`, which are by the sample's name, is more than rounding. Else say how large they are."""
    worst = max(gaps, key=lambda name: gaps[name])
    if gaps[worst] > TOLERANCE:
        raise Failed(f"{worst}: {fault} by {gaps[worst]:.1%}")
    return f"within {gaps[worst]:.0e}"


class Trial:
    model: Any
    """Set once the pipeline has accepted the model, and has added its tokens."""

    def __init__(self, folder: Path, processor: Any, config: Any, options: Mapping[str, Any], tuning: Tuning) -> None:
        self.tuning, self.cap, self.packs = tuning, options.get("max_tiles"), bool(options.get("packing"))
        self.family = family_of(processor, config, options.get("family"))
        self.refused: dict[str, str] = {}
        """By the example's name: why the pipeline refuses it, as it would in a run."""
        self.examples = list(EXAMPLES)
        if is_native(self.family, options.get("video")):  # As frames, a clip is several images to the model.
            try:
                form_of(self.family)
                self.examples.append(VIDEO)
            except ConfigError as error:
                self.refused[VIDEO.name] = str(error)
        chats = {"path": write_chats(folder, self.examples), "task": "chat", "frames": FRAMES_TAKEN, "augment": False}
        # No example is to be shortened, and the check of packing makes its own rows.
        fixed = {"max_length": 2**16, "pad_to": 8, "max_tiles": None, "packing": False, "max_row_tiles": None}
        fixed["image_tokens"] = 2**15
        self.pipeline = Pipeline(
            train={"uncapped": chats, "capped": {**chats, "max_tiles": self.cap or _TILES_FOR_THE_MODEL}},
            test={"box": {"path": write_box(folder), "task": "detection", "max_tiles": self.cap, "metrics": []}},
            processor=self.family,
            **{**options, **fixed, "family": None},
        )
        self.chat_format = self.pipeline.chat_format
        self.producer = self.pipeline.entry("capped", "train").producer

    @cached_property
    def light_model(self) -> Any:
        """For images without a cap, whose many tiles would take a real vision tower minutes on a CPU."""
        if self.model.num_parameters() > _LIGHT:
            with suppress(ConfigError):
                return random_model(shrunken(self.model.config))
        return self.model

    @cached_property
    def tuned_model(self) -> Any:
        """The model itself, which from now on has the adapters and the frozen parts of a run."""
        return self.tuning.apply(self.model, self.family.weight_parts)

    @cached_property
    def samples(self) -> dict[Example, Encoded]:
        """For the model."""
        return self._encoded("capped")

    @cached_property
    def uncapped(self) -> dict[Example, Encoded]:
        """For comparing with the processor, which knows no `max_tiles`."""
        return self._encoded("uncapped")

    @cached_property
    def references(self) -> dict[Example, dict[str, Any]]:
        """The processor's inputs."""
        made = {example: reference_inputs(self.chat_format, example) for example in self.uncapped}
        return {example: inputs for example, inputs in made.items() if inputs is not None}

    def _encoded(self, name: str) -> dict[Example, Encoded]:
        entry, encoded = self.pipeline.entry(name, "train"), {}
        for number, example in enumerate(self.examples):
            try:
                encoded[example] = entry.producer.render(entry.producer.plan(entry.dataset.visit(number)))
            except BadSample as error:
                if example in (ONE_IMAGE, VIDEO):  # The settings ask for these.
                    raise
                self.refused[example.name] = str(error)
        return encoded

    def alone(self, sample: Encoded) -> Batch:
        """Without any padding."""
        return Collator.of(self.chat_format)([[sample]])

    def batch(self, samples: Iterable[Encoded]) -> Batch:
        return Collator.of(self.chat_format, multiple=8)([[sample] for sample in samples])

    @cached_property
    def states_alone(self) -> dict[Example, Tensor]:
        return {
            example: states_of(self.model, self.alone(sample).model_inputs())[0]
            for example, sample in self.samples.items()
        }

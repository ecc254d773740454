"""transformers' object detectors as a recipe, with their images and their classes."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from lit_mm.errors import ConfigError
from lit_mm.families.family import WeightParts
from lit_mm.families.processors import load
from lit_mm.models.loading import load_model, skeleton_of
from lit_mm.pipeline.entry import STAGES
from lit_mm.runtime import components
from lit_mm.runtime.patching import attribute_replaced
from lit_mm.runtime.transformers_private import built_in_float32
from lit_mm.runtime.validation import Count, checked
from lit_mm.sources.parsing.tables import fold

PARTS = WeightParts(projector=r"^(?!.*backbone)", vision=r"(?<!text_)backbone")
"""The backbone is `vision`, a text encoder is `language`, and all that follows them is `projector`."""
_STRIDE = 32
"""The models that take squares, such as RT-DETR, join feature maps that fit only at a multiple of this."""


@dataclass
@checked
class Detector:
    """An object detector of transformers, such as DETR, RT-DETR, D-FINE or Grounding DINO, under `model=detector`."""

    name: str
    """The model's name on the Hub, or its folder."""
    size: Count | None = None
    """The shorter side of its images, in pixels. Default: that of the model's processor."""

    @cached_property
    def config(self) -> Any:
        return load("AutoConfig", self.name)

    @property
    def is_one(self) -> bool:
        """Whether the model is a detector at all."""
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        return self.reads_names or type(self.config) in MODEL_FOR_OBJECT_DETECTION_MAPPING

    @cached_property
    def processor(self) -> Any:
        if not self.is_one:
            raise ConfigError(f"{self.name} is a {self.config.model_type} model, which model=detector cannot train.")
        return load("AutoProcessor" if self.reads_names else "AutoImageProcessor", self.name)

    @property
    def reads_names(self) -> bool:
        """Whether it is told the categories as text, in place of having an output for each."""
        return self.config.model_type.endswith("grounding-dino")

    @property
    def image_processor(self) -> Any:
        return self.processor.image_processor if self.reads_names else self.processor

    @property
    def task(self) -> dict[str, Any]:
        """The task that gives it images as its processor would."""
        sides = self.image_processor.size
        own = sides.get("shortest_edge") or sides.get("height") or sides["max_height"]
        size, longest = self.size or own, sides.get("longest_edge") or sides.get("max_width") or own
        if sides.get("height"):
            return {"name": "boxes", "size": math.ceil(size / _STRIDE) * _STRIDE, "square": True}
        return {"name": "boxes", "size": size, "max_size": longest * size // own}

    def with_its_task(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """The `data` settings, in which entries of boxes get that task. Training is augmented unless they say."""

        def changed(entry: Any, stage: str) -> Any:
            entry = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
            if (given := entry.get("task")) and components.name_of(given) not in ("boxes", "detection"):
                return entry
            options = components.options_of(given)
            if own := [key for key in ("size", "max_size", "square") if key in entry | options]:
                raise ConfigError(f"a detector's checkpoint and export keep model.size, not `{own[0]}`. Set that.")
            if stage == "predict" and "categories" not in entry | options:
                options["categories"] = []  # All that the model knows, whatever labels the images have already.
            augment = True if entry.get("augment") is None else entry["augment"]
            return entry | {"task": self.task | options, "augment": augment}

        stages = {stage: data[stage].items() for stage in STAGES if isinstance(data.get(stage), Mapping)}
        return {
            **data,
            **{stage: {name: own and changed(own, stage) for name, own in stages[stage]} for stage in stages},
        }

    def build(self, classes: Sequence[str] = ()) -> Any:
        """With an output for each of the `classes`, or else with its own. A class that it knows keeps its weights."""
        kind = "AutoModelForZeroShotObjectDetection" if self.reads_names else "AutoModelForObjectDetection"
        published = load_model(kind, self.name, mapped=False)
        config = deepcopy(published.config)
        if classes:
            config.id2label, config.label2id = dict(enumerate(classes)), {name: at for at, name in enumerate(classes)}
        if config.model_type == "detr":  # Its authors trained it so, and its published config says otherwise.
            config.auxiliary_loss = True
        model, weights = built_in_float32(type(published), config), published.state_dict()
        fresh, by_class = model.state_dict(), class_weights(model)
        weights |= {name: in_classes(weights[name], classes_of(published), fresh[name], model) for name in by_class}
        model.load_state_dict(weights)
        model.new_weights = published.new_weights | by_class
        return model


def classes_of(model: Any) -> list[str]:
    return [name for _, name in sorted(model.config.id2label.items())]


def class_weights(model: Any) -> set[str]:
    """The names of the weights that have a row for each class: those that grow with one more."""
    with attribute_replaced(model, "config", deepcopy(model.config)):
        model.config.num_labels += 1
        larger = skeleton_of(model).state_dict()
    return {name for name, weight in model.state_dict().items() if weight.shape != larger[name].shape}


def in_classes(stored: Tensor, stored_classes: Sequence[str], fresh: Tensor, model: Any) -> Tensor:
    """The `stored` rows at the numbers that their classes have in the model. A new class keeps its `fresh` row."""
    classes = classes_of(model)
    rows = fresh.detach().to("cpu", copy=True)
    for row, earlier in enumerate(numbers_in(stored_classes, classes)):
        if earlier >= 0:
            rows[row] = stored[earlier]
    rows[len(classes) :] = stored[len(stored_classes) :]  # That of the background, where there is one.
    return rows


def numbers_in(known: Sequence[str], names: Sequence[str]) -> list[int]:
    """Each name's place among the `known` ones, if need be in another case, or -1."""
    places = {fold(name): at for at, name in enumerate(known)} | {name: at for at, name in enumerate(known)}
    return [places.get(name, places.get(fold(name), -1)) for name in names]

"""The one constructor of `Pipeline` and `MultimodalDataModule`."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from lit_mm.errors import located, unknown
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import FamilyChoice, ModelConfig, ProcessorArgument, family_of
from lit_mm.fewshot.config import FewShot
from lit_mm.pipeline.entry import STAGES, Entries, Entry, parse_entries
from lit_mm.pipeline.options import Options
from lit_mm.runtime import components
from lit_mm.text.codecs import Codec

Function = TypeVar("Function", bound=Callable[..., None])


@dataclass(frozen=True)
class Arguments:
    """The constructor's arguments, checked as far as they can be without opening a file."""

    entries: Mapping[str, Mapping[str, Entry]]
    """By stage, then by name."""
    processor: ProcessorArgument | None
    model_config: str | Path | ModelConfig | None
    fewshot: FewShot | None
    options: Options
    given: Mapping[str, object]
    """All of them by name, as the user gave them."""
    _chat_formats: dict[str, ChatFormat] = field(default_factory=dict)

    def chat_format(self, family: FamilyChoice | None) -> ChatFormat:
        """It needs no dataset, so the tokenizer can be had before the files are there."""
        if str(family) not in self._chat_formats:
            chosen = family_of(self.processor, self.model_config, family)
            self._chat_formats[str(family)] = ChatFormat(chosen, self.options.template, self.options.codec)
        return self._chat_formats[str(family)]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Arguments":
        others = {
            name: value
            for name, value in given.items()
            if name not in (*STAGES, "processor", "model_config", "fewshot")
        }
        options = components.construct(Options, components.plain(others), "data", {})
        fewshot = given.get("fewshot")
        if fewshot is not None and not isinstance(fewshot, FewShot):
            with located("fewshot"):
                fewshot = components.construct(FewShot, components.plain(fewshot), "few-shot", {})
        entries = parse_entries({stage: given.get(stage) for stage in STAGES}, fewshot.phase if fewshot else None)
        return cls(entries, given.get("processor"), given.get("model_config"), fewshot, options, given)


def _naming_the_nearest_keyword(function: Function) -> Function:
    """An unknown keyword is refused as an unknown config key is, and not by Python's TypeError."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*positional: object, **keywords: object) -> None:
        for name in keywords:
            if name not in known:
                raise unknown("data option", name, known)
        function(*positional, **keywords)

    return cast(Function, checked)


class TakesArguments:
    """Gives a class the constructor, and hands it what the user passed through `_take`."""

    @_naming_the_nearest_keyword
    def __init__(
        self,
        train: Entries | None = None,
        val: Entries | None = None,
        test: Entries | None = None,
        predict: Entries | None = None,
        *,
        processor: ProcessorArgument | None = None,
        model_config: str | Path | ModelConfig | None = None,
        fewshot: Mapping[str, Any] | FewShot | None = None,
        batch_size: int = Options.batch_size,
        eval_batch_size: int | None = Options.eval_batch_size,
        num_workers: int | None = Options.num_workers,
        max_length: int = Options.max_length,
        packing: bool = Options.packing,
        seed: int = Options.seed,
        family: FamilyChoice | None = Options.family,
        template: str | None = Options.template,
        codec: str | Mapping[str, Any] | Codec | type[Codec] | None = Options.codec,
        prompts: str | os.PathLike | None = Options.prompts,
        max_tiles: int | None = Options.max_tiles,
        max_row_tiles: int | None = Options.max_row_tiles,
        video: Literal["frames", "native"] = Options.video,
        exact_pixels: bool = Options.exact_pixels,
        resize_on_device: bool = Options.resize_on_device,
        pad_to: int | Literal["max_length"] = Options.pad_to,
        group_by_length: bool = Options.group_by_length,
        temperature: float = Options.temperature,
        steps_per_epoch: int | None = Options.steps_per_epoch,
        on_error: Literal["skip", "raise"] = Options.on_error,
        error_budget: float = Options.error_budget,
        allow_changed_data: bool = Options.allow_changed_data,
        run_dir: str | os.PathLike | None = Options.run_dir,
        pin_memory: bool | None = Options.pin_memory,
        prefetch_factor: int = Options.prefetch_factor,
        multiprocessing_context: str | None = Options.multiprocessing_context,
    ) -> None:
        """Named dataset entries in, batches for a vision-language model out.

        Args:
            train: The entries to train on, by name. Each is an `Entry`, a dict with its keys, or a path.
            val: The entries to validate on.
            test: The entries to test on.
            predict: The entries to generate answers for. They need no answers of their own.
            processor: A model's name or folder, its processor, or a `ModelSpec`. Default: the tiny model's.
            model_config: The model's config, for a `processor` that is an object and so does not tell the model.
            fewshot: The phase of a few-shot study: a `FewShot`, or a dict with its keys.
            batch_size: Rows per device. A row is one sample, or several under `packing`.
            eval_batch_size: Rows per device outside training. Default: `batch_size`; on a GPU, `lit-mm train` takes as
                many as fit.
            num_workers: The processes that make each loader's batches, on each rank. They change no batch.
                Default: one for each CPU that this rank has to spare, up to 8.
            max_length: The most tokens in a row, image tokens included. A longer sample is shortened; in evaluation its
                question is never cut.
            packing: Put several training samples in each row.
            seed: Decides order, prompts and augmentation in training. Evaluation does not use it.
            family: The name or dotted path of the family that prepares the images. Of a list, the one for the
                processor's class is taken, and else the last. Default: the model's own.
            template: The chat template: `plain`, `vicuna_v1.1`, `llama2`, `llama3`, `mistral`, `chatml`, or a Jinja
                file. Default: the model's own.
            codec: How boxes and points are written. None (`null`) takes the form that the model was trained on.
            prompts: A YAML or JSON file of prompt lists by task. Default: the built-in lists.
            max_tiles: The most tiles in an image's grid; a thumbnail comes on top. Default: the model's own limit.
            max_row_tiles: With packing, the most tiles in a row.
            video: A video goes in as `frames`, which are images, or in the model's `native` form.
            exact_pixels: Resize with the model's own image processor, at its speed.
            resize_on_device: Make tiles that are larger than their image where the batch lands, and not in a worker.
            pad_to: Rows are padded to a multiple of this, or to `max_length`.
            group_by_length: Without packing, give each step rows of like length. `lit-mm train` also groups its
                evaluation batches.
            temperature: The entries' shares are raised to the power 1/temperature, so a higher one evens them out.
            steps_per_epoch: The optimizer steps of an epoch. Default: enough to draw as many samples as the train
                entries hold.
            on_error: `skip` bad samples, or `raise` at the first.
            error_budget: Training stops when more than this share of an entry, rounded up, is bad.
            allow_changed_data: Resume though the datasets or the mix differ from the checkpoint's.
            run_dir: Where skipped.jsonl and the few-shot manifest go. Default: the trainer's folder.
            pin_memory: Pin each batch, for a quicker copy to the GPU. Default: when there is a CUDA device.
            prefetch_factor: The batches that each worker makes ahead.
            multiprocessing_context: How workers start: `fork`, `spawn` or `forkserver`. Default: the system's way.
        """
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self._take(Arguments.parse(given))

    def _take(self, arguments: Arguments) -> None:
        raise NotImplementedError

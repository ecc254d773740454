"""The arguments of TRL's `GRPOTrainer`, from a `Pipeline`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lit_mm.batches.conversation import ConversationProducer
from lit_mm.errors import ConfigError
from lit_mm.pipeline.counts import SampleCounts
from lit_mm.pipeline.overlap import refuse_large_overlap
from lit_mm.pipeline.parts import with_every_question
from lit_mm.pipeline.pipeline import Pipeline, Process
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.pipeline.worker_batches import TrainingStream
from lit_mm.training.checkpoint.folders import record_of, write_record
from lit_mm.training.export.processor import ServedInputs
from lit_mm.training.grpo.prompts import Prompts
from lit_mm.training.grpo.rewards import rewards_of


def grpo_inputs(pipeline: Pipeline) -> dict[str, Any]:
    """The `train_dataset`, `reward_funcs`, `processing_class` and `callbacks` of TRL's `GRPOTrainer`.

    The prompts are those that evaluation would make of the train entries, and the rewards are the entries' metrics.

        trainer = GRPOTrainer(model, args=GRPOConfig("runs/grpo"), **grpo_inputs(pipeline))
    """
    if find_spec("trl") is None:
        raise ConfigError('GRPO needs TRL: pip install ".[trl]", or pip install trl.')
    from datasets import Dataset

    if not pipeline.names("train"):
        raise ConfigError("there is no train entry. Give the Pipeline one.")
    refuse_large_overlap(pipeline.datasets)
    pipeline.show_overview(Process.current(), accumulation=None)
    entries = {name: _as_evaluated(pipeline, name) for name in pipeline.names("train")}
    options, sizes = pipeline.options, {name: len(entry.dataset) for name, entry in entries.items()}
    counts = SampleCounts("train", sizes, options.on_error, options.error_budget)
    processor = ServedInputs.of(pipeline).processor()  # It has the pipeline's template, added tokens and image budget.
    processor.tokenizer.padding_side = "left"
    prompts = Prompts(TrainingStream.of(entries, options), processor, counts)
    return {
        "train_dataset": Dataset.from_dict({"position": np.arange(len(prompts))}).with_transform(prompts),
        "reward_funcs": rewards_of(list(entries.values()), pipeline.chat_format),
        "processing_class": processor,
        "callbacks": [_RecordData(pipeline, list(entries.values()))],
    }


def _as_evaluated(pipeline: Pipeline, name: str) -> OpenEntry:
    """With a sample for each question about an image. TRL goes through the same rows in each epoch."""
    entry = pipeline.validating_on(name).entry(name, "val")
    producer, setup = entry.producer, entry.producer.setup
    if type(producer) is not ConversationProducer:
        raise ConfigError(f"train.{name}: the task {setup.task_name} has no written answer to reward.")
    if producer.native_video and "videos" in setup.provides:
        raise ConfigError(f"train.{name}: TRL takes no videos. Set video='frames' to give it their frames.")
    return replace(entry, dataset=with_every_question(entry.dataset, setup.task))


class _RecordData(TrainerCallback):
    """Puts the pipeline's settings beside each saved model, so that it is scored as it was trained."""

    def __init__(self, pipeline: Pipeline, entries: list[OpenEntry]) -> None:
        self._pipeline, self._entries = pipeline, entries
        self._record: dict[str, Any] = {}

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # To log images TRL gathers them, which a rank with only text skips. The others would wait for it for ever.
        args.log_multimodal &= args.world_size == 1

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        chat_format, known = self._pipeline.chat_format, model.config.get_text_config().vocab_size
        if any(chat_format.vocabulary.controls[token] >= known for token in chat_format.codec.tokens()):
            raise ConfigError(
                "the model lacks the tokens in which the codec writes boxes, so no answer could earn a reward. "
                "Start from an export of a run with this codec, or leave out `codec`."
            )
        self._pipeline.write_manifest(Process(args.process_index, args.world_size, Path(args.output_dir)))
        for entry in self._entries:
            longest = entry.producer.longest_answer(entry.dataset.probes())
            if longest >= (args.max_completion_length or longest + 1):
                raise ConfigError(
                    f"train.{entry.dataset.name} has an answer of {longest} tokens, which would be cut off and get the "
                    f"lowest reward. Raise max_completion_length from {args.max_completion_length} to over {longest}."
                )
        if args.should_save:
            self._record = record_of(self._pipeline, model)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write(args, state, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write(args, state, "")

    def _write(self, args: Any, state: Any, folder: str) -> None:
        if args.should_save:
            write_record(Path(args.output_dir) / folder, self._record, state.global_step)

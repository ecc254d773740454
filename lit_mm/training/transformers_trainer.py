"""transformers' Trainer over a `Pipeline`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, PredictionOutput, TrainOutput, get_last_checkpoint

from lit_mm.batches.batch import Batch
from lit_mm.errors import ConfigError, check_choice, located, warn
from lit_mm.families.spec import ModelSpec
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.pipeline import Pipeline, Process, State
from lit_mm.pipeline.steps import loss_weights
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.export.processor import save_processor
from lit_mm.training.losses.sample_losses import SampleLosses, trainable

STATE_FILE = "pipeline_state.pt"
_REPLACED = {
    "train_dataset": "Give the Pipeline a train entry.",
    "eval_dataset": "Give the Pipeline a val entry.",
    "data_collator": "The pipeline makes the batches.",
    "compute_metrics": "Name the metrics in the entry's `metrics`.",
    "preprocess_logits_for_metrics": "Name the metrics in the entry's `metrics`.",
    "compute_loss_func": "For another loss, write your own loop over `pipeline.steps`.",
}
_PIPELINE_OPTIONS = {
    "per_device_train_batch_size": "batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "data_seed": "seed",
    "dataloader_num_workers": "num_workers",
    "dataloader_prefetch_factor": "prefetch_factor",
    "dataloader_pin_memory": "pin_memory",
    "dataloader_multiprocessing_context": "multiprocessing_context",
}
_REFUSED = {
    name: fix
    for names, fix in {
        "train_sampling_strategy group_by_length sortish_sampler": "Use the Pipeline's group_by_length or packing.",
        "auto_find_batch_size": "The batch size decides the stream, so set the Pipeline's batch_size.",
        "label_smoothing_factor": "For another loss, write your own loop over `pipeline.steps`.",
        "bf16_full_eval fp16_full_eval": "Use bf16 or fp16, which hold for evaluation too.",
        "enable_jit_checkpoint": "It can save in the middle of a step, so use save_steps.",
        "fsdp deepspeed parallelism_config": "Use DDP, or `lit-mm train trainer=fsdp`.",
        "generation_max_length": "Set the entry's max_new_tokens.",
        "generation_num_beams generation_config": "Set it in the model's generation_config.",
    }.items()
    for name in names.split()
}
_WITHOUT_EFFECT = {
    name: reason
    for names, reason in {
        "remove_unused_columns label_names length_column_name": "the pipeline makes the model's inputs",
        "ignore_data_skip": "a resume goes on from the stored place, and reads no batch twice",
        "average_tokens_across_devices": "every supervised token of a step weighs alike, on all ranks",
        "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object include_for_metrics batch_eval_metrics "
        "predict_with_generate": "evaluation keeps no logits, and scores each entry by its own metrics",
    }.items()
    for name in names.split()
}


class PipelineTrainer(Trainer):
    """A `transformers.Trainer` that takes a `Pipeline` in place of datasets, a collator and metrics.

    trainer = PipelineTrainer(model, TrainingArguments("runs/first", max_steps=1000), pipeline=pipeline)
    trainer.train()
    trainer.evaluate()
    """

    def __init__(
        self, model: Any = None, args: TrainingArguments | None = None, *, pipeline: Pipeline, **options: Any
    ) -> None:
        if find_spec("accelerate") is None:
            raise ConfigError('PipelineTrainer needs accelerate: pip install ".[trainer]", or pip install accelerate.')
        for name, fix in _REPLACED.items():
            if options.pop(name, None) is not None:
                raise ConfigError(f"PipelineTrainer takes no {name}. {fix}")
        _check_pipeline(pipeline)
        args = _agreeing_with(pipeline.options, args or TrainingArguments())
        if args.eval_strategy != "no" or args.eval_on_start:
            _check_entries(pipeline, "val")
        self.pipeline = pipeline
        # The Trainer wants an eval_dataset before it will schedule evaluations. Nothing reads this one.
        super().__init__(model, args, eval_dataset=pipeline.names("val") or None, **options)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or (getattr(self.model, "tp_size", None) or 1) > 1:
            raise ConfigError("PipelineTrainer cannot train a sharded model. Use DDP, or `lit-mm train trainer=fsdp`.")
        self.model_accepts_loss_kwargs = True  # So the Trainer does not divide our loss by the accumulation.
        self.add_callback(_EpochFromSteps())

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *more: Any, **options: Any) -> TrainOutput:
        """Start at the place that the checkpoint holds; else at that of a loaded state, or at the beginning."""
        checkpoint = self._checkpoint(resume_from_checkpoint)
        self.pipeline.begin_run()
        try:
            if checkpoint:
                with located(checkpoint):
                    self.pipeline.resume(_read_state(Path(checkpoint)))
                    self.get_train_dataloader()  # Refuses other data or another global batch before weights are read.
                    _check_weights_fit(Path(checkpoint), self.model)
            return super().train(checkpoint, *more, **options)
        finally:
            self.pipeline.close()

    def get_train_dataloader(self) -> TrainLoader:
        return self.pipeline.train_loader(self.args.gradient_accumulation_steps, self._process())

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], int]:
        """The Trainer reads the ids and the mask, to count tokens and operations."""
        batches = list(islice(epoch_iterator, num_batches))
        if not batches:  # A resumed epoch is shorter than the Trainer expects.
            return [], 0
        inputs = [
            {"batch": batch, "weight": weight, "input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
            for batch, weight in zip(batches, loss_weights(batches), strict=True)
        ]
        return inputs, len(inputs)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: object = None
    ) -> Tensor:
        """The batch's part of the step's mean loss per supervised token."""
        if return_outputs:
            raise ConfigError("PipelineTrainer keeps no logits. Call the model on inputs['batch'].model_inputs().")
        with self.accelerator.autocast():  # The Trainer's own covers the model's `forward`, and not the head's chunks.
            losses, tokens = SampleLosses(self.model)(model, inputs["batch"].to(self.args.device))
        return trainable(losses.sum() / tokens.sum() * inputs["weight"], model)

    def evaluate(
        self, eval_dataset: None = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The scores of the val entries as `eval_NAME_METRIC`, and the mean of their losses as `eval_loss`."""
        if eval_dataset is not None:
            raise ConfigError(f"evaluate takes no eval_dataset. {_REPLACED['eval_dataset']}")
        metrics = Evaluation(self.pipeline, "val").scores(self._outcomes("val"), metric_key_prefix, "_")
        self.log(metrics)
        self.control: TrainerControl = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(
        self, test_dataset: str = "test", ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Generate for the "test" or the "predict" entries, and write `predictions/NAME.jsonl` in the output folder.

        The result's `predictions` hold each entry's by sample key, and its `metrics` are as those of `evaluate`.
        """
        if not isinstance(test_dataset, str):
            raise ConfigError("predict takes no dataset. Give the Pipeline a test entry, and call predict().")
        check_choice("stage", test_dataset, ("test", "predict"))
        evaluation, outcomes = Evaluation(self.pipeline, test_dataset), self._outcomes(test_dataset)
        if self.args.should_save:
            evaluation.write(Path(self.args.output_dir), outcomes)
        metrics = evaluation.scores(outcomes, metric_key_prefix, "_")
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        predictions = {name: {item.target.key: item.prediction for item in found} for name, found in outcomes.items()}
        return PredictionOutput(predictions, None, metrics)

    def save_model(self, output_dir: str | None = None, *more: Any, **options: Any) -> None:
        """Also save the pipeline's processor, as `lit-mm export` does, unless a `processing_class` was given.

        The Trainer begins each checkpoint with this call. A checkpoint gets the place in the stream instead.
        """
        folder, args = Path(output_dir or self.args.output_dir), self.args
        is_checkpoint = self.control.should_save and folder.name.startswith(PREFIX_CHECKPOINT_DIR)
        with _saving_own_names(self.model) if is_checkpoint else nullcontext():
            super().save_model(output_dir, *more, **options)
        if is_checkpoint:
            state = self.pipeline.state_dict()  # On all ranks together.
            if args.should_save and not args.save_only_model:
                torch.save(state, folder / STATE_FILE)
        elif args.should_save and self.processing_class is None:
            self._save_processor(folder)

    def _save_processor(self, folder: Path) -> None:
        family = self.pipeline.chat_format.family
        is_llava = getattr(getattr(self.model, "config", None), "model_type", None) == "llava"
        if family.processor is None and not (isinstance(family, ModelSpec) and is_llava):
            return
        try:
            save_processor(self.pipeline, folder)
        except ConfigError as error:
            warn(f"the model was saved without a processor: {error}")

    def _checkpoint(self, wanted: str | Path | bool | None) -> str | None:
        if wanted is not True:
            return str(wanted) if wanted else None
        if last := get_last_checkpoint(self.args.output_dir):
            return last
        raise ConfigError(f"{self.args.output_dir} holds no checkpoint. Leave out resume_from_checkpoint.")

    def _process(self) -> Process:
        args = self.args
        on_cpu, workers = args.device.type == "cpu", args.dataloader_num_workers or None  # 0 is its default.
        return Process(args.process_index, args.world_size, Path(args.output_dir), on_cpu=on_cpu, num_workers=workers)

    def _outcomes(self, stage: str) -> dict[str, list[Outcome]]:
        """Those of all ranks, for each entry."""
        _check_entries(self.pipeline, stage)
        self.model.eval()
        if callable(getattr(self.optimizer, "eval", None)):  # A schedule-free optimizer swaps the weights.
            self.optimizer.eval()
        evaluation, outcomes = Evaluation(self.pipeline, stage), {}
        for name, loader in self.pipeline.eval_loaders(stage, self._process()).items():
            generate = evaluation.generates(name) and not (self.args.prediction_loss_only and stage == "val")
            own: list[Outcome] = []
            for batch in loader:
                with torch.no_grad(), self.accelerator.autocast():
                    own += evaluation.outcomes(self.model, name, batch.to(self.args.device), generate=generate)
            outcomes[name] = evaluation.gathered(name, own)
        return outcomes


class _EpochFromSteps(TrainerCallback):
    """A Trainer that skips no batches counts a resumed epoch from its start."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any) -> None:
        state.epoch = state.global_step / more["train_dataloader"].progress.steps_per_epoch


@contextmanager
def _saving_own_names(model: Any) -> Iterator[None]:
    """`save_pretrained` gives the weights of LLaVA and others their older names, which the Trainer cannot load back."""
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


def _check_pipeline(pipeline: Pipeline) -> None:
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(
            f"pipeline must be a Pipeline, not a {type(pipeline).__name__}. A DataModule has `.pipeline`."
        )
    for stage, entries in pipeline.entries.items():
        for name, entry in entries.items():
            if (kind := entry.producer.setup.traits.batch_kind) != "conversation":
                fix = "Use `lit-mm train`" if kind == "preference" else "Write your own loop over `pipeline.steps`"
                raise ConfigError(f"{stage}.{name}: PipelineTrainer has no loss for {kind} batches. {fix}.")


def _check_entries(pipeline: Pipeline, stage: str) -> None:
    if not pipeline.names(stage):
        raise ConfigError(
            f"there is no {stage} entry to evaluate. Give the Pipeline one, as in {stage}={{NAME: PATH}}."
        )


def _check_weights_fit(checkpoint: Path, model: Any) -> None:
    """The Trainer would only log weights that it cannot place, and go on without them."""
    stored = {name for file in checkpoint.glob("model*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118
    if unplaced := sorted(stored - model.state_dict().keys()):
        raise ConfigError(
            f"the model has no place for {len(unplaced)} of the checkpoint's weights, such as {unplaced[0]}. "
            "Build the model as in the run that saved it."
        )


def _read_state(checkpoint: Path) -> State:
    if not checkpoint.is_dir():
        raise ConfigError("there is no such checkpoint folder.")
    if not (checkpoint / STATE_FILE).is_file():
        raise ConfigError(
            f"it has no {STATE_FILE}, so the place in the data is unknown: it is from another Trainer, or was saved "
            "with save_only_model. Load its weights with from_pretrained, and start a new run."
        )
    return torch.load(checkpoint / STATE_FILE, weights_only=True)


def _agreeing_with(options: Options, args: TrainingArguments) -> TrainingArguments:
    """A copy of `args` that has the pipeline's batch sizes, and under which the Trainer skips no batch.

    Each argument that concerns the data must agree with the pipeline, or is warned about, or is refused.
    """
    decided = {**vars(options), "eval_batch_size": options.eval_rows}
    if options.num_workers is None:
        decided["num_workers"] = args.dataloader_num_workers
    for name, value in _changed(args).items():
        if option := _PIPELINE_OPTIONS.get(name):
            if value != decided[option]:
                raise ConfigError(
                    f"TrainingArguments has {name}={value!r}, but the pipeline decides that and has "
                    f"{option}={decided[option]!r}. Remove it, and pass {option}={value!r} to Pipeline."
                )
        elif name in _REFUSED:
            raise ConfigError(f"PipelineTrainer cannot honour {name}={value!r}. {_REFUSED[name]}")
        elif name in _WITHOUT_EFFECT or name.startswith("dataloader_"):
            warn(f"{name} has no effect: {_WITHOUT_EFFECT.get(name, 'the pipeline runs its own loaders')}.")
        elif name == "seed" and value != options.seed and args.data_seed is None:
            warn(f"seed={value} does not order the data, which follows the Pipeline's seed={options.seed}.")
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise ConfigError(f"each rank makes its own batches. Remove {name} from accelerator_config.")
    if args.n_gpu > 1:
        raise ConfigError(
            f"one process cannot feed {args.n_gpu} GPUs. Start it with `torchrun --nproc-per-node {args.n_gpu}`, "
            "or set CUDA_VISIBLE_DEVICES to one."
        )
    agreeing = copy.copy(args)
    agreeing.per_device_train_batch_size = options.batch_size
    agreeing.per_device_eval_batch_size = decided["eval_batch_size"]
    agreeing.ignore_data_skip = True
    return agreeing


def _changed(args: TrainingArguments) -> dict[str, Any]:
    """The arguments that are not at their defaults."""
    changed = {}
    for field in fields(args):
        value = getattr(args, field.name, None)
        if value not in (field.default, None, [], ""):
            changed[field.name] = value
    if args.use_cpu:  # Then transformers has turned it off itself.
        changed.pop("dataloader_pin_memory", None)
    return changed

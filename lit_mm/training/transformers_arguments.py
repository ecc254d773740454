"""What becomes of the `TrainingArguments` that concern the data: each agrees, is warned about or is refused."""

import copy
from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from lit_mm.errors import ConfigError, warn
from lit_mm.pipeline.options import Options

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


def agreeing_with(options: Options, args: TrainingArguments) -> TrainingArguments:
    """A copy of `args` that has the pipeline's batch sizes, and under which the Trainer skips no batch."""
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

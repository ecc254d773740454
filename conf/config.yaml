defaults:
  - _self_
  - trainer: auto
  - logger: csv
  - model: tiny
  - data: demo
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: fit  # or test, predict
ckpt: null  # a checkpoint to resume from, or to test
init_from: null  # a checkpoint whose weights start a new run
seed: 0
run_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
threads: null  # torch's CPU threads per process; null leaves them alone
default_epochs: 1  # used when neither trainer.max_steps nor trainer.max_epochs is set
validate_first: false  # also validate before the first step, and report that as before/NAME/METRIC
early_stopping: null  # stop after this many validations without a better checkpoint.monitor
checkpoint:
  monitor: val/loss  # chooses best.ckpt
  every_n_steps: 1000  # last.ckpt is also saved after each epoch and on SIGTERM

# The DataModule's arguments: see docs/datasets.md.
data:
  train: {}
  val: {}
  test: {}
  predict: {}
  fewshot: null
  batch_size: 4
  eval_batch_size: null
  num_workers: 2
  max_length: 2048
  packing: false
  seed: ${seed}
  template: null
  codec: plain
  prompts: null
  max_tiles: null
  max_row_tiles: null
  exact_pixels: false
  pad_to: 8
  group_by_length: true
  temperature: 1.0
  steps_per_epoch: null
  on_error: skip
  error_budget: 0.01
  allow_changed_data: false
  pin_memory: null
  prefetch_factor: 2
  multiprocessing_context: null

# Which weights train, and how fast: see docs/models.md. The model group adds what to build.
model:
  lr: 2e-5
  vision_lr: null
  projector_lr: null
  freeze: []
  weight_decay: 0.0
  warmup: 0.05
  final_lr_ratio: 0.0
  gradient_checkpointing: false
  lora_rank: 0
  lora_alpha: null
  lora_dropout: 0.0

hydra:
  output_subdir: null
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}

defaults:
  - defaults_from_code  # every key of `data` and `model`: see lit_mm/cli/settings.py
  - _self_
  - trainer: auto
  - logger: csv
  - model: tiny
  - data: demo
  - optimizer: adamw
  - schedule: cosine
  - callbacks: []
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: fit  # or validate, test, predict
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
  every_n_steps: 1000  # last.ckpt is also saved after each epoch and on a signal
  all_weights: false  # true also keeps the weights that a named base supplies

# The DataModule's arguments: see docs/reference/options.md.
data:
  train: {}
  val: {}
  test: {}
  predict: {}
  fewshot: null
  seed: ${seed}

# Each is chosen by its group, or by a class's dotted path: see docs/models.md.
optimizer:
  _target_: null
schedule:
  _target_: null
callbacks: {}

hydra:
  output_subdir: null
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}

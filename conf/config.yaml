defaults:
  - defaults_from_code  # the keys of the run, of `data` and of `model`; `lit-mm train --cfg job` prints them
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

hydra:
  output_subdir: null
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}

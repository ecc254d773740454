# @package _global_
# The episodes of demo_fewshot in the novel phase. Their base run has learnt the task, so a few gentle steps do.
defaults:
  - demo_fewshot
  - _self_

data:
  steps_per_epoch: ${trainer.max_steps}
  train:
    starter: null
model:
  lr: 1e-4
  vision_lr: null
trainer:
  max_steps: 50

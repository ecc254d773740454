# @package _global_
# Tune SmolVLM's adapters on preference pairs: python train.py experiment=dpo pairs=FILE
defaults:
  - override /model: smolvlm
  - override /data: custom

pairs: ???
default_epochs: 2
model:
  lora_rank: 16
  freeze: [vision, projector]  # Only adapters train, so the reference is the model with them off.
  lr: 2e-4
  warmup: 0.1
  dpo_beta: 0.1
data:
  batch_size: 8
  max_tiles: 1
  train:
    pairs:
      path: ${pairs}
      task: preference

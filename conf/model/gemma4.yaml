# @package _global_
model:
  kind: pretrained
  name: google/gemma-4-E2B-it  # or any Gemma 4 checkpoint
  attention: null
  lr: 1e-5
  freeze: [vision]

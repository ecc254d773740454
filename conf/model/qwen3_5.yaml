# @package _global_
model:
  kind: pretrained
  name: Qwen/Qwen3.5-0.8B  # or any Qwen3.5 checkpoint
  attention: null
  lr: 1e-5
  freeze: [vision]

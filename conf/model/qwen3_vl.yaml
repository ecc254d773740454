# @package _global_
model:
  kind: pretrained
  name: Qwen/Qwen3-VL-2B-Instruct  # or any Qwen3-VL checkpoint
  attention: null
  lr: 1e-5
  freeze: [vision]

# @package _global_
model:
  kind: pretrained
  name: Qwen/Qwen2.5-VL-3B-Instruct  # or any Qwen2.5-VL checkpoint
  attention: null
  lr: 1e-5
  freeze: [vision]

# @package _global_
model:
  kind: pretrained
  name: llava-hf/llava-onevision-qwen2-0.5b-ov-hf  # or any LLaVA-OneVision checkpoint
  attention: null
  freeze: [vision]
  lr: 1e-5

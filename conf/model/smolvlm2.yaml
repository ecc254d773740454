# @package _global_
model:
  kind: pretrained
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct  # or any SmolVLM2 checkpoint; it needs the `video` extra
  attention: null
  lr: 3e-5
  freeze: [vision]

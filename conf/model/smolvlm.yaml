# @package _global_
model:
  kind: pretrained
  name: HuggingFaceTB/SmolVLM-256M-Instruct  # or any Idefics3 or SmolVLM checkpoint
  attention: null
  lr: 3e-5
  freeze: [vision]

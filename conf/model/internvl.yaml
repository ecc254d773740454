# @package _global_
model:
  kind: pretrained
  name: OpenGVLab/InternVL3-1B-hf  # or any InternVL checkpoint in transformers' format
  attention: null
  freeze: [vision]
  lr: 2e-5

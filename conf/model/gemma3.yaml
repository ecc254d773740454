# @package _global_
model:
  kind: pretrained
  name: google/gemma-3-4b-it  # or any Gemma 3 checkpoint that takes images
  attention: null
  lr: 1e-5
  freeze: [vision]

# @package _global_
model:
  kind: pretrained
  name: google/paligemma2-3b-pt-224  # or any PaliGemma or PaliGemma 2 checkpoint
  attention: null
  lr: 1e-5
  freeze: [vision]

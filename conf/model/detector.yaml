# @package _global_
# An object detector of transformers: DETR, RT-DETR, D-FINE or Grounding DINO. See docs/how-to/detection.md.
default_epochs: 15
model:
  kind: detector
  name: facebook/detr-resnet-50
  size: null
  lr: 1e-4
  vision_lr: 1e-5
  weight_decay: 1e-4
  freeze: [language]  # Grounding DINO's text encoder
data:
  min_steps_per_epoch: 100  # A few images need 1,500 steps too.
trainer:
  gradient_clip_val: 0.1

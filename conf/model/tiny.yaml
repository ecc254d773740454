# @package _global_
model:
  kind: tiny
  image_size: 64
  patch_size: 16
  width: 96
  vision_layers: 2
  language_layers: 2
  fit: pad
  thumbnail: true
  lr: 1.5e-3
  weight_decay: 0.05
data:
  batch_size: 16

# @package _global_
threads: 1  # its tensors are too small to share out, and the workers need the other cores
model:
  kind: tiny
  image_size: ${oc.select:demo_image_size,48}
  patch_size: 24
  width: 64
  vision_layers: 1
  language_layers: 2
  fit: pad
  thumbnail: true
  lr: 2e-3
  vision_lr: 2e-4
  weight_decay: 0.05
data:
  batch_size: 16

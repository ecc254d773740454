# @package _global_
# Any image-text-to-text checkpoint. `lit-mm verify NAME` shows first whether it is fed rightly.
model:
  kind: pretrained
  name: ???
  attention: null
  lr: 1e-5
  freeze: [vision]

# @package _global_
model:
  kind: pretrained
  name: facebook/Perception-LM-1B  # or any PerceptionLM checkpoint. It needs timm.
  attention: null
  freeze: [vision]
  lr: 2e-5

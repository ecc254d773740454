# @package _global_
# LLaVA's first stage: only the new projector trains.
model:
  kind: composed
  vision: facebook/dinov2-small
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  image_size: null
  feature_layer: -2
  fit: pad
  thumbnail: true
  attention: null
  projector_lr: 1e-3
  freeze: [vision, language]

# @package _global_
model:
  kind: pretrained
  name: llava-hf/llava-1.5-7b-hf  # or any LLaVA checkpoint in transformers' format
  attention: null
  freeze: [vision]
  gradient_checkpointing: true

# @package _global_
model:
  kind: pretrained
  name: llava-hf/llava-v1.6-mistral-7b-hf  # or any LLaVA-NeXT checkpoint in transformers' format
  attention: null
  freeze: [vision]
  gradient_checkpointing: true

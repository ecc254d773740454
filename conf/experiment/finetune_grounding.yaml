# @package _global_
# Teach SmolVLM to find blood cells and to read receipts: python train.py experiment=finetune_grounding root=FOLDER
defaults:
  - override /model: smolvlm
  - override /data: custom

root: ???
validate_first: true
data:
  max_tiles: 1
  batch_size: 2
  group_by_length: false
  train:
    cells: {path: "${root}/bccd", split: train, weight: 1, augment: true}
    receipts: {path: "${root}/sroie", task: {name: ocr, style: document}, weight: 1, holdout: 4, metrics: []}
  val:
    cells: {path: "${root}/bccd", split: val, limit: 4, metrics: []}
trainer:
  max_steps: 12

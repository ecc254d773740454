# @package _global_
# Teach SmolVLM to find BCCD's white cells from k images. docs/few-shot.md has the scores.
#   python train.py -m experiment=fewshot_bccd root=FOLDER data.fewshot.k_shot=1,5,10,30
defaults:
  - override /model: smolvlm
  - override /data: custom

root: ???
model:
  lr: 1e-4
  vision_lr: 2e-5
  freeze: []
data:
  batch_size: 8
  max_tiles: 1
  steps_per_epoch: ${trainer.max_steps}
  codec: {name: digits, decimals: 2}
  fewshot: {phase: novel, novel: [WBC], k_shot: 30, seed: 0}
  train:
    cells:
      path: ${root}/bccd
      split: train
      # Ask for white cells by name. An answer to "all objects" lacks the red cells, so its end would carry no loss.
      task: {name: detection, categories: [WBC], prompts: ["{categories}"]}
      augment:
        geometry: [{name: crop, scale: [0.5, 1.0]}, flip, {name: flip, vertical: true}]
  test:
    cells:
      path: ${root}/bccd
      split: test
      task: ${data.train.cells.task}
      max_new_tokens: 48
trainer:
  max_steps: 600

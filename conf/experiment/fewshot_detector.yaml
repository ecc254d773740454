# @package _global_
# Teach DETR to find all three kinds of BCCD's cells from k images of each. docs/few-shot.md has the scores.
#   python train.py -m experiment=fewshot_detector root=FOLDER data.fewshot.k_shot=1,5,10
defaults:
  - override /model: detector
  - override /data: custom

root: ???
data:
  fewshot: {phase: novel, novel: [Platelets, RBC, WBC], k_shot: 10, seed: 42}
  train:
    cells:
      path: ${root}/bccd
      augment:
        paste: 12
        geometry: [{name: crop, scale: [0.5, 1.0]}, flip, {name: flip, vertical: true}]

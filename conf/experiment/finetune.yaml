# @package _global_
# Fine-tune SmolVLM on captions, chats and VQA under one folder: python train.py experiment=finetune root=FOLDER
defaults:
  - override /model: smolvlm
  - override /data: custom

root: ???
validate_first: true
data:
  max_tiles: 1
  train:
    captions:
      path: ${root}/coco/annotations/captions_train2017.json
      weight: 3
    chats:
      path: ${root}/llamafactory/mllm_demo.json
      weight: 0.5
      holdout: 2
    vqa:
      path: ${root}/vqa-rad/trainset.json
      weight: 4
      holdout: 24
      metrics: []
  val:
    captions:
      path: ${root}/coco/annotations/captions_val2017.json
      limit: 24
      metrics: []
trainer:
  max_steps: 40

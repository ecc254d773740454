# @package _global_
# Scenes that the package draws into its cache on first use.
default_epochs: 4
data:
  num_workers: 1
  max_tiles: 1
  steps_per_epoch: 500
  train:
    captions:
      path: ${demo:captions_train.json}
      weight: 1
    chat:
      path: ${demo:chat_train.json}
      weight: 2
    vqa:
      path: ${demo:vqa_train.json}
      weight: 5
  val:
    vqa:
      path: ${demo:vqa_val.json}
  test:
    captions:
      path: ${demo:captions_test.json}
      metrics: [exact_match]
    vqa:
      path: ${demo:vqa_test.json}
      report_by: kind

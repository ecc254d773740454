# @package _global_
# Scenes that the package draws into its cache on first use. `ignore` lists the fields that no task reads.
default_epochs: 4
demo_novel: [cyan circle, orange square, purple triangle, yellow square]  # for the few-shot experiments
data:
  num_workers: 1
  max_tiles: 1
  steps_per_epoch: 750
  packing: true
  max_length: 128
  batch_size: 4
  eval_batch_size: 16
  train:
    captions:
      path: ${demo:captions_train.json}
      ignore: [annotations.id]
      weight: 1
    chat:
      path: ${demo:chat_train.json}
      weight: 2
    vqa:
      path: ${demo:vqa_train.json}
      ignore: [kind]
      weight: 5
    detection:
      path: ${demo:instances_train.json}
      ignore: [annotations.id, annotations.area]
      weight: 0.01
      name_all: false  # the list of names would fill most of a row
    rec: {path: "${demo:instances_train.json}", task: rec, weight: 0.01, ignore: [annotations.id, annotations.area]}
    reg: {path: "${demo:instances_train.json}", task: reg, weight: 0.01, ignore: [annotations.id, annotations.area]}
    ocr: {path: "${demo:signs/train}", task: ocr, weight: 0.02}
    extract: {path: "${demo:signs/train}", task: extract, weight: 0.01}
  val:
    vqa:
      path: ${demo:vqa_val.json}
      overlap: drop  # A few scenes were drawn twice by chance.
      ignore: [kind]
  test:
    captions:
      path: ${demo:captions_test.json}
      overlap: drop
      ignore: [annotations.id]
      metrics: [exact_match]
      limit: 100
    vqa:
      path: ${demo:vqa_test.json}
      overlap: drop
      report_by: kind
      limit: 600

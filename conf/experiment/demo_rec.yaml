# @package _global_
# The tiny model learns to give the box of a named shape.
defaults:
  - override /data: custom

default_epochs: 6
model:
  language_layers: 3
data:
  num_workers: 1
  steps_per_epoch: 900
  group_by_length: false
  codec: {name: bins, bins: 16}
  train:
    rec: {path: "${demo:instances_train.json}", task: rec, weight: 3, ignore: [annotations.id, annotations.area]}
    reg: {path: "${demo:instances_train.json}", task: reg, weight: 0.5, ignore: [annotations.id, annotations.area]}
    detection:
      path: ${demo:instances_train.json}
      ignore: [annotations.id, annotations.area]
      weight: 0.5
      name_all: false  # the list of names would be longer than all else
  val:
    rec: {path: "${demo:instances_val.json}", task: rec, ignore: [annotations.id, annotations.area]}
  test:
    rec: {path: "${demo:instances_test.json}", task: rec, ignore: [annotations.id, annotations.area]}
    detection:
      path: ${demo:instances_test.json}
      ignore: [annotations.id, annotations.area]
      name_all: false

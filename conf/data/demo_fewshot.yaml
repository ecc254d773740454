# @package _global_
# The demo's shapes as 3-way episodes with anonymous labels, so that only the references can tell the answer.
demo_novel: [cyan circle, orange square, purple triangle, yellow square]
demo_novel_lr: 1e-4
demo_image_size: 24  # for the tiny model: one token per crop
default_epochs: 3
data:
  num_workers: 1
  steps_per_epoch: 600
  group_by_length: false
  train:
    shapes:
      path: ${demo:instances_train.json}
      overlap: drop  # A few scenes were drawn twice by chance.
      ignore: [annotations.id, annotations.area]
      task: {name: fewshot_classification, n_way: 3, anonymous: true}
  val:
    shapes:
      path: ${demo:instances_val.json}
      ignore: [annotations.id, annotations.area]
      task: ${data.train.shapes.task}
  test:
    shapes:
      path: ${demo:instances_test.json}
      ignore: [annotations.id, annotations.area]
      task: ${data.train.shapes.task}
    shuffled:
      path: ${demo:instances_test.json}
      ignore: [annotations.id, annotations.area]
      task: ${data.train.shapes.task}
      shuffle_references: true

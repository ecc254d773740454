# @package _global_
# The demo's shapes as 3-way episodes with anonymous labels, so that only the references can tell the answer.
demo_novel: [cyan circle, orange square, purple triangle, yellow square]
demo_image_size: 24  # for the tiny model: one token per crop
default_epochs: 2
data:
  num_workers: 1
  steps_per_epoch: 500
  group_by_length: false
  train:
    shapes:
      path: ${demo:instances_train.json}
      overlap: drop  # A few scenes were drawn twice by chance.
      ignore: [annotations.id, annotations.area]
      task: {name: fewshot_classification, n_way: 3, anonymous: true}
      weight: 2
    # To find the reference that matches the query, a new model must learn two things at once, and neither pays alone.
    # When the queries come from two scenes, it pays to find their few shapes among the references, and the rest follows.
    starter:
      path: ${data.train.shapes.path}
      overlap: drop
      ignore: ${data.train.shapes.ignore}
      task: ${data.train.shapes.task}
      limit: 2
      weight: 1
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

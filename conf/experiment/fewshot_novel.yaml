# @package _global_
# The novel phase: give init_from=BASE_RUN/checkpoints/last.ckpt. Every k trains for the same steps; k = 0 only tests.
defaults:
  - override /data: demo_novel

data:
  fewshot:
    phase: novel
    novel: ${oc.select:demo_novel,null}
    base: null
    preset: null
    k_shot: 5
    seed: 42
    unit: image
    balanced: true
    extra_objects: no_loss
    max_inference_size: null
    manifest: null

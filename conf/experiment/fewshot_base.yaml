# @package _global_
# The base phase. With a dataset's path, also give data.fewshot.novel=[...] or data.fewshot.preset=NAME.
defaults:
  - override /data: demo_fewshot

data:
  fewshot:
    phase: base
    novel: ${oc.select:demo_novel,null}
    base: null
    preset: null
    novel_in_base: drop_annotation
    max_inference_size: null

# Weights, gradients and optimizer state are sharded over all devices (FSDP2). Checkpoints stay single files.
defaults:
  - auto

strategy:
  _target_: lightning.pytorch.strategies.ModelParallelStrategy
  tensor_parallel_size: 1
  data_parallel_size: all
  save_distributed_checkpoint: false
devices: auto
inference_mode: false

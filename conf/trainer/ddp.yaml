# NCCL on GPUs, gloo on the CPU.
defaults:
  - auto

strategy: ddp
devices: auto

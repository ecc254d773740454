# Needs the wandb package.
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: lit_mm
  offline: false

# Needs the tensorboard package. Several at once: logger=[csv,tensorboard]
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard

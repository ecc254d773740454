"""The LightningModule, its callbacks, and the models that the command line can build."""

"""A run's settings: composed from the configs and the command line, and completed from a checkpoint."""

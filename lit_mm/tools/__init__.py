"""What the commands other than `train` and `export` do."""

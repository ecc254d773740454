"""From files to samples. Nothing here imports torch."""

"""One run from start to end: its folder, its ranks, its Trainer and its summary."""

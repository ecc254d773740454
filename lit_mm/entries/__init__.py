"""A named dataset entry: its settings, its samples and its task."""

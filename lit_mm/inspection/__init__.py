"""Look at the data before a run: the preview page and the check."""

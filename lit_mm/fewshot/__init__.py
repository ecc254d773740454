"""Category splits, k-shot sampling, the manifest and the reference table."""

"""The loaders that Lightning iterates."""

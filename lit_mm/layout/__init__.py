"""Batches for layout-to-image models."""

"""Holds on the items of the cache."""

from lit_mm.runtime.cache import hold

__all__ = ["hold"]

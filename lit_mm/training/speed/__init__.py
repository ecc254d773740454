"""Bring a model to its device, and choose the fastest path through it that gives the right results."""

"""Preference pairs: two answers to one prompt, and their batches."""

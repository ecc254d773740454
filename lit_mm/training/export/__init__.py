"""A checkpoint as files that transformers or peft load without lit_mm."""

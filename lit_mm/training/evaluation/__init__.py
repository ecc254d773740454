"""Generate and score answers, and write them to files."""

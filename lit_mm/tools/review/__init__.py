"""What a run got wrong, and which labels are probably wrong: the records, how they are gathered, and the page."""

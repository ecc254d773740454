"""What a reader left unused, and what is doubtful in the samples that it made."""

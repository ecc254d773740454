"""What `lit-mm predict` writes: lines, tables and labels."""

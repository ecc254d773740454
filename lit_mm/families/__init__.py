"""How a family of models turns images into tiles and tokens."""

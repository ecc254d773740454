"""`lit-mm verify`: show that a model is fed correctly, on a few samples that are drawn for the purpose."""

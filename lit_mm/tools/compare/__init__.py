"""`lit-mm compare`: two runs on the samples that they share."""

"""The losses: cross-entropy on the answers' tokens, and DPO on pairs of answers."""

"""What TRL's `GRPOTrainer` needs of a `Pipeline`: prompts, rewards and a processor. The algorithm is TRL's."""

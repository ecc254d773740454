"""From a conversation to token ids and tiles, and from generated ids back to an answer."""

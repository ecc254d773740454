"""From turns to token ids and loss masks."""

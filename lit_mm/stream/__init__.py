"""Which samples form which row of which step: a pure function of sizes, seed and step."""

"""The ways of isolating a command. Each enforces a policy in full, or refuses it by name."""

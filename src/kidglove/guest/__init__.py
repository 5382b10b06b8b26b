"""The supervisor inside a sandbox, and the protocol that it speaks. Standard library only."""

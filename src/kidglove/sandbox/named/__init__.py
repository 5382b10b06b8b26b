"""Sandboxes that outlive a command. A detached daemon owns each one, and clients reach it over a Unix socket."""

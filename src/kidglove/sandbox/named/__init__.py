"""Sandboxes that outlive a command. A detached daemon runs each one, and clients reach it over a Unix socket."""

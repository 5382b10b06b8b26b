"""Sandboxes that outlive a command. A detached holder owns each one, and clients reach it over a Unix socket."""

"""What a sandbox may do, as plain data: reading it, checking it, layering it and trusting it."""

"""Templates that tenants build: a base, steps that each run in a sandbox, and a snapshot of the result."""

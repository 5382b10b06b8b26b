"""A sandbox that this process runs itself."""

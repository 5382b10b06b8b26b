"""The `gvisor` back end."""

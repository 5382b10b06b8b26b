"""A graphical session inside a sandbox, for computer-use agents."""

"""Tools that a model can call, built on a sandbox."""

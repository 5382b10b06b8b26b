"""A sandbox for what AI agents run."""

__version__ = "0.1.0"

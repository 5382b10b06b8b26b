"""Deciding whether a person is asked, and asking. It is never a boundary: the sandbox is."""

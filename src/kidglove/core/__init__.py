"""The compiled program, and the Python that talks to it."""

"""Thin wrappers of kernel interfaces. They decide nothing, and raise OSError naming the call that failed."""

"""A sandbox's only way out: a proxy process on the host, and the rules that it applies.

For each connection it parses the name strictly, normalises it once, matches the rules, resolves it, classifies the
address, and dials that very address. Real secrets exist only on this side.
"""

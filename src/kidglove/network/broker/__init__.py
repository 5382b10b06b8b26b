"""MCP servers that run outside a sandbox, and the door through which it reaches their listed tools.

    owner (`broker`) ── warden (`warden`) ── service (`gate` → `relay` → `upstream`) ── each server

The owner decides how each server starts (`launch`) and binds the port. Only the service parses what a sandbox or a
server sends. The warden does nothing but outlive the others, and end them.
"""

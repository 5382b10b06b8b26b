"""MCP servers that run outside a sandbox, and the endpoint through which it reaches their listed tools.

    client (`broker`) ── reaper (`reaper`) ── service (`endpoint` → `upstream`) ── each server

The client decides how each server starts (`server_launch`) and binds the port. Only the service parses what a sandbox
or a server sends. The reaper does nothing but outlive the others, and end them.
"""

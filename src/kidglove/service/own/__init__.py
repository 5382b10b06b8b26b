"""The server's end of `Sandbox(server=...)`. It knows no HTTP: `web/own.py` carries its calls."""

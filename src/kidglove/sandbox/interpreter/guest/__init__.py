"""Programs that run inside a sandbox, where kidglove is not installed. They import only each other and IPython.

A kernel reads one request a line, as JSON: {"code", "env"}, and perhaps "lasting_env". It writes one message a line,
whose "type" is "ready" (once), then for each request "started", any of "stdout", "stderr", "result" and "error", and
"done". SIGINT to its process group, after "started", interrupts the cell.
"""

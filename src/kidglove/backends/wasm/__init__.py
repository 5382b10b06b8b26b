"""The `wasm` back end: WASI modules and Python snippets under wasmtime.

    client ──── fork server ──── init ─┬─ spawner
                                       └─ one runner for each command

The boundary is WebAssembly's, so init is outside it. A runner is a process so that it can be killed even while it waits
in a call to the host, and so that wasmtime never shares memory with the client's secrets. It is forked from a Python
that has wasmtime loaded, which init is not, so init asks the spawner.
"""

"""The `wasm` back end: WASI modules and Python snippets under wasmtime.

    owner ──── zygote ──── supervisor ──── one runner for each command

The boundary is WebAssembly's, so the supervisor is outside it. A runner is a process so that it can be killed
even while it waits in a call to the host, and so that wasmtime never shares memory with the owner's secrets.
"""

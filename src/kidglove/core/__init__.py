"""The compiled program, and the Python that talks to it.

    client ── monitor ── init ── commands

A back end describes a sandbox as a `plan`. `operations` and `filesystem` turn that into the flat list that the program
in `c/` carries out, and `monitor` starts that program. `protocol` is what the client then says to init.
"""

"""Starting sandboxes on this kernel.

    owner ── zygote ── keeper ── guest ── commands

The owner (`client`) is never forked: it has threads and secrets. It starts one `zygote`, with an empty
environment, which forks a `keeper` for each sandbox. The keeper builds the filesystem (`rootfs`) and stays
outside the PID namespace, the only process that can still mount (`covers`). Its child gives up every
privilege (`inside`) and becomes the guest. They all end when the owner does.
"""

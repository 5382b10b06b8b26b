"""What passes between a VM's first process and the monitor outside: FUSE messages, and orders in their shape."""

from __future__ import annotations

import struct

REQUEST = struct.Struct("<2I2Q2I8x")  # length, opcode, id, node, user, group
REPLY = struct.Struct("<IiQ")  # length, error, the request's id
LARGEST_TRANSFER = 1 << 18
LARGEST_MESSAGE = LARGEST_TRANSFER + 4096

# /usr is mounted by itself, read-only, and its files are read without being opened: that spares most of a command's
# requests. Its requests' ids have this bit set.
UNOPENED = 1 << 63

# An order is a reply to request 0, with one of these for its error. Each is acknowledged.
PAUSE = 101  # Send no further request.
RESUME = 102  # It carries the time (8 bytes), a seed, and for a VM that is yet to become a sandbox its settings.
SEED_SIZE = 64
ACKNOWLEDGEMENT = REQUEST.pack(REQUEST.size, 0, 0, 0, 0, 0)

# The numbers of the VM's two virtio-serial ports, or of the vsock ports that it connects to.
FILES_PORT = 1
STREAM_PORT = 2


def order(kind: int, payload: bytes = b"") -> bytes:
    return REPLY.pack(REPLY.size + len(payload), kind, 0) + payload

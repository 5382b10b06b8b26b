"""`signal` and `socket` without their enum wrappers, which take longer to import than a sandbox to start."""

import _socket as socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

__all__ = ["signal", "socket"]

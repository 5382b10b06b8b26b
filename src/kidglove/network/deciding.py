"""The owner's side of holding: each question from the proxy goes to a callback, on a thread of its own.

A question is an entry for `network.allow`. Its answer is YES or NO, and that entry again.
"""

from __future__ import annotations

import threading

from kidglove.core.posix import NO_SIGNAL, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

YES, NO = b"+", b"-"
LONGEST_MESSAGE = 512


class Decider:
    """It ends when the proxy hangs up, or on `close`. Neither waits for a callback."""

    def __init__(self, line: socket.socket, decide: Callable[[str], bool]) -> None:
        self._line = line
        self._decide = decide
        self._lock = threading.Lock()  # so that no thread uses the descriptor's number after it is closed
        threading.Thread(target=self._listen, name="kidglove-held", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            try:
                self._line.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def _listen(self) -> None:
        try:
            while entry := self._line.recv(LONGEST_MESSAGE):
                threading.Thread(target=self._answer, args=(entry,), name="kidglove-hold", daemon=True).start()
        except OSError:
            pass
        finally:
            with self._lock:
                self._line.close()

    def _answer(self, entry: bytes) -> None:
        answer = NO
        try:
            if self._decide(entry.decode()):
                answer = YES
        finally:
            with self._lock:
                try:
                    self._line.send(answer + entry, NO_SIGNAL)
                except OSError:
                    pass  # The sandbox has closed meanwhile.

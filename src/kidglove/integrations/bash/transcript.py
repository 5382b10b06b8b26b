"""What a persistent shell has said, sorted into output, status and reports. Pure, and bounded whatever it is fed."""

from __future__ import annotations

from kidglove.integrations.bash import driver
from kidglove.integrations.bash.clip import Clip

_MOST_REPORTED = 8 << 20  # Linux allows a program about 2 MiB of variables.
_HIGHEST_STATUS = 255


class Transcript:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tag = b""
        self._held = b""  # which may be the start of the marker
        self._reports = bytearray()
        self._before = Clip(capacity)
        self._after = Clip(capacity)  # from background jobs, and kept for the next call
        self.status: int | None = None

    def expect(self, tag: bytes, capacity: int | None = None) -> None:
        """Begin a call. Given a `capacity`, it is the tool's own, and no output of earlier jobs is put in it."""
        self._tag, self.status = tag, None
        self._reports.clear()
        if capacity is None:
            self._before, self._after = self._after, Clip(self._capacity)
        else:
            self._before = Clip(capacity)

    @property
    def is_flooded(self) -> bool:
        """No call is waiting, and background jobs have said more than will be shown."""
        return self.status is not None and self._after.is_full

    def add_output(self, data: bytes) -> None:
        if self.status is not None:
            self._after.add(data)
            return
        marker = b"\0" + self._tag
        data = self._held + data
        at = data.find(marker)
        end = at + len(marker) + driver.STATUS_DIGITS
        if at >= 0 and end <= len(data):
            digits = data[at + len(marker) : end]
            self.status = min(int(digits), _HIGHEST_STATUS) if digits.isdigit() else _HIGHEST_STATUS
            self._before.add(data[:at])
            self._after.add(data[end:])
            self._held = b""
        else:
            keep = len(marker) + driver.STATUS_DIGITS
            self._before.add(data[:-keep])
            self._held = data[-keep:]

    def add_report(self, data: bytes) -> None:
        self._reports += data
        del self._reports[:-_MOST_REPORTED]

    def state(self, tag: bytes) -> driver.State | None:
        return driver.parse_report(bytes(self._reports), tag)

    @property
    def complaint(self) -> str:
        """The last thing that a shell said before its driver began."""
        return self._reports[-500:].decode(errors="replace").strip().rpartition("\n")[2]

    def output(self) -> Clip:
        self._before.add(self._held)
        self._held = b""
        return self._before

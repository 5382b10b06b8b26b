"""What a persistent shell has said, sorted into output, status and reports. Pure, and bounded whatever it is fed."""

from kidglove.sandbox.local.shell import driver

_NOTICE = b"\n[... %d bytes cut ...]\n"
_CONTINUATION = bytes(range(0x80, 0xC0))
_LONGEST_CHARACTER = 4
_MOST_REPORTED = 8 << 20  # Linux allows a program about 2 MiB of variables.
_HIGHEST_STATUS = 255


class Clip:
    """The start and the end of a stream of any length, in constant memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size > self._capacity

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._head += data[: self._capacity - len(self._head)]
        self._tail += data[-self._capacity :]
        del self._tail[: -self._capacity]

    def text(self, most: int) -> bytes:
        """At most that many bytes, unless even the notice of the cut is longer. No UTF-8 character is split."""
        most = min(most, self._capacity)
        if self._size <= most:
            return bytes(self._head)
        half = max(0, most - len(_NOTICE % self._size)) // 2
        end, start = half, len(self._tail) - half
        while end > max(0, half - _LONGEST_CHARACTER) and self._head[end] in _CONTINUATION:
            end -= 1
        for _ in range(_LONGEST_CHARACTER):
            start += start < len(self._tail) and self._tail[start] in _CONTINUATION
        head, tail = self._head[:end], self._tail[start:]
        return bytes(head + _NOTICE % (self._size - len(head) - len(tail)) + tail)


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

"""Taking secrets out of the WebSocket frames (RFC 6455) that a server sends, without I/O."""

from __future__ import annotations

from collections.abc import Mapping

from kidglove.network.scrub import Scrubber, scrub

_FINAL, _RESERVED, _OPCODE, _MASKED = 0x80, 0x70, 0x0F, 0x80
_CONTINUATION, _TEXT, _BINARY, _CLOSE, _PING, _PONG = 0, 1, 2, 8, 9, 10
_MAX_CONTROL = 125
_LENGTH_BYTES = {126: 2, 127: 8}


class FrameScrubber:
    """Passes payloads on as they arrive, in frames of its own, which is allowed when no extension is in use."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = replacements
        self._scrubber = Scrubber(replacements)
        self._held = b""  # part of a header or of a control frame
        self._remaining = 0  # of the payload of the data frame that is arriving
        self._final = True  # whether that frame ends its message
        self._opcode = _CONTINUATION  # of the next data frame to go out

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        frames = []
        position = 0
        while position < len(data):
            if not self._remaining:
                header = _parse_header(data[position : position + 10])
                if header is None:
                    break
                final, opcode, size, length = header
                if opcode >= _CLOSE:
                    end = position + size + length
                    if end > len(data):
                        break
                    frames.append(self._control(opcode, data[position + size : end]))
                    position = end
                    continue
                self._begin(final, opcode, length)
                position += size
            payload = data[position : position + self._remaining]
            position += len(payload)
            frames.append(self._data(payload))
        self._held = data[position:]
        return b"".join(frames)

    def _begin(self, final: bool, opcode: int, length: int) -> None:
        in_message = not self._final
        if in_message != (opcode == _CONTINUATION):
            raise ValueError("WebSocket fragments are out of order")
        if not in_message:
            self._opcode = opcode
        self._final, self._remaining = final, length

    def _data(self, payload: bytes) -> bytes:
        self._remaining -= len(payload)
        ends_message = self._final and not self._remaining
        clean = self._scrubber.feed(payload)
        if ends_message:
            clean += self._scrubber.finish()
        elif not clean:
            return b""
        opcode, self._opcode = self._opcode, _CONTINUATION
        return _frame(ends_message, opcode, clean)

    def _control(self, opcode: int, payload: bytes) -> bytes:
        clean = scrub(payload, self._replacements)
        if len(clean) > _MAX_CONTROL:
            clean = clean[:_MAX_CONTROL]
            if opcode == _CLOSE:  # the reason, after the status code, must remain UTF-8
                clean = clean[:2] + clean[2:].decode("utf-8", "ignore").encode()
        return _frame(True, opcode, clean)


def _parse_header(data: bytes) -> tuple[bool, int, int, int] | None:
    """Whether the frame is final, its opcode, and the sizes of its header and payload."""
    if len(data) < 2:
        return None
    # Masking or an extension, such as compression, would hide a secret from the scrubber.
    if data[0] & _RESERVED or data[1] & _MASKED:
        raise ValueError("a WebSocket frame is masked or uses an extension")
    final, opcode, length = bool(data[0] & _FINAL), data[0] & _OPCODE, data[1]
    if opcode not in (_CONTINUATION, _TEXT, _BINARY, _CLOSE, _PING, _PONG):
        raise ValueError("a WebSocket frame has an unknown opcode")
    if opcode >= _CLOSE and (not final or length > _MAX_CONTROL):
        raise ValueError("a WebSocket control frame is fragmented or too long")
    size = 2 + _LENGTH_BYTES.get(length, 0)
    if len(data) < size:
        return None
    if size > 2:
        length = int.from_bytes(data[2:size])
    if length >> 63:
        raise ValueError("a WebSocket frame is too long")
    return final, opcode, size, length


def _frame(final: bool, opcode: int, payload: bytes) -> bytes:
    first = (_FINAL if final else 0) | opcode
    if len(payload) < 126:
        return bytes([first, len(payload)]) + payload
    marker = 126 if len(payload) < 1 << 16 else 127
    return bytes([first, marker]) + len(payload).to_bytes(_LENGTH_BYTES[marker]) + payload

"""Taking secrets out of responses.

This catches a server that echoes a key, in the usual encodings. It cannot catch one that can be made to transform it.
"""

from __future__ import annotations

import base64
import html
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

MAX_PIECE = 1 << 16

_MIN_BASE64 = 8  # anything shorter would match by chance
_INPUT_STEP = 1 << 14  # zlib copies the input that it has not used yet, so large inputs would take quadratic time


class Scrubber:
    """Replaces the leftmost, then longest, needle in one pass, with the same result however the stream is cut."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = dict(replacements)
        self._needles = sorted(filter(None, replacements), key=len, reverse=True)
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Holds back only an ending that may yet become a needle, so that complete events are never delayed."""
        return self._replace(self._held + data, last=False)

    def finish(self) -> bytes:
        """Releases what was held back. The scrubber is then ready for another stream."""
        return self._replace(self._held, last=True)

    def _replace(self, data: bytes, *, last: bool) -> bytes:
        pieces: list[bytes] = []
        position = 0
        hold = len(data) if last else self._unfinished(data, 0)
        # Plain searches are much faster than the pattern, and nearly all data holds no needle.
        if any(needle in data for needle in self._needles):
            for match in re.finditer(b"|".join(map(re.escape, self._needles)), data):
                if match.start() >= hold:
                    break
                pieces += data[position : match.start()], self._replacements[match[0]]
                position = match.end()
                if position > hold:
                    hold = self._unfinished(data, position)
        pieces.append(data[position:hold])
        self._held = data[hold:]
        return b"".join(pieces)

    def _unfinished(self, data: bytes, start: int) -> int:
        """The first place from `start` on where the rest of `data` is a proper prefix of a needle, or else its end."""
        first = len(data)
        for needle in self._needles:
            position = data.find(needle[0], max(start, len(data) - len(needle) + 1), first)
            while position >= 0 and not needle.startswith(data[position:]):
                position = data.find(needle[0], position + 1, first)
            if position >= 0:
                first = position
        return first


def scrub(data: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    scrubber = Scrubber(replacements)
    return scrubber.feed(data) + scrubber.finish()


def forms(secret: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """Maps each usual encoding of the secret to the same encoding of the placeholder."""
    if not secret:
        return {}
    found: dict[bytes, bytes] = {}
    for needle, replacement in zip(_escaped(secret), _escaped(placeholder), strict=True):
        found.setdefault(needle, replacement)
    # With equal lengths modulo three, the base64 around the replacement still decodes.
    padded = placeholder + b"_" * ((len(secret) - len(placeholder)) % 3)
    for needle, replacement in zip(_inside_base64(secret), _inside_base64(padded), strict=True):
        if len(needle) >= _MIN_BASE64:
            found.setdefault(needle, replacement)
    return found


def _escaped(value: bytes) -> list[bytes]:
    text = value.decode("utf-8", "surrogateescape")
    texts = [text]
    for encoded in quote(value, safe=""), quote(value, safe="/"), quote_plus(value):
        texts += encoded, re.sub("%..", lambda match: match[0].lower(), encoded)
    for encoded in json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]:
        texts += encoded, encoded.replace("/", "\\/")
    encoded = html.escape(text)
    texts += encoded, encoded.replace("&#x27;", "&#39;"), html.escape(text, quote=False)
    return [each.encode("utf-8", "surrogateescape") for each in texts]


def _inside_base64(value: bytes) -> Iterator[bytes]:
    """At each alignment, the characters that depend on `value` alone, and not on its neighbours."""
    for offset, first in enumerate((0, 2, 3)):
        for encode in base64.b64encode, base64.urlsafe_b64encode:
            yield encode(bytes(offset) + value)[first : (offset + len(value)) * 8 // 6]


class Decompressor:
    """Undoes one Content-Encoding, so that the body can be scrubbed."""

    def __init__(self, content_encoding: bytes) -> None:
        self._encoding = content_encoding.strip().lower() or b"identity"
        if self._encoding not in (b"gzip", b"x-gzip", b"deflate", b"identity"):
            raise ValueError("unsupported content encoding")
        self._stream: zlib._Decompress | None = None
        self._held = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Lazy, so that a bomb takes constant memory. Exhaust the iterator before the next call."""
        for start in range(0, len(data), _INPUT_STEP):
            step = data[start : start + _INPUT_STEP]
            if self._encoding == b"identity":
                yield step
            else:
                yield from self._inflate(step)

    def finish(self) -> None:
        if self._held or (self._stream is not None and not self._stream.eof):
            raise ValueError("the compressed body is cut short")

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        data, self._held = self._held + data, b""
        while True:
            if self._stream is None or self._stream.eof:
                if len(data) < 2:  # too few to tell the format
                    self._held = data
                    return
                self._stream = zlib.decompressobj(self._window_bits(data))
            try:
                piece = self._stream.decompress(data, MAX_PIECE)
            except zlib.error:
                raise ValueError("the compressed body is corrupt") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            if piece:
                yield piece
            elif not data:
                return

    def _window_bits(self, start: bytes) -> int:
        if self._encoding != b"deflate":
            return 16 + zlib.MAX_WBITS
        if self._stream is not None:  # only gzip may have several members
            raise ValueError("stray bytes follow the compressed body")
        # "deflate" should have a zlib header (RFC 1950), but some servers leave it out.
        has_header = start[0] & 0x0F == zlib.DEFLATED and int.from_bytes(start[:2]) % 31 == 0
        return zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS

"""Reading JSON Lines whose last line may have been cut off by a kill."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from kidglove.errors import KidgloveError
from kidglove.text import printable

_LONGEST_LINE = 256 << 20


def encoded(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(file: BinaryIO, what: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with its place for a message. The file is left just before a cut-off line."""
    number = 0
    while line := file.readline(_LONGEST_LINE):
        number += 1
        place = f"{printable(str(file.name))}, line {number}"
        if not line.strip():
            continue
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            if line.startswith(b'{"') and not line.endswith(b"\n") and len(line) < _LONGEST_LINE and number > 1:
                file.seek(-len(line), 1)
                return
            record = None
        if not isinstance(record, dict):
            raise KidgloveError(f"{place} is not part of {what}: that is UTF-8, with one JSON object a line")
        yield place, record

"""Just enough DNS (RFC 1035) to answer a sandbox's lookups, without I/O. No query is ever forwarded."""

from __future__ import annotations

import socket
import struct

from kidglove.record import Record

_HEADER = struct.Struct("!6H")  # identifier, flags, and the sizes of the four sections
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_NO_ERROR, _NO_SUCH_NAME = 0, 3
_A, _AAAA = 1, 28
_INTERNET = 1
_MAX_LABEL, _MAX_NAME = 63, 255
_NAME_IN_QUESTION = 0xC000 | _HEADER.size  # a compression pointer


class Query(Record):
    name: str  # as sent, not normalised; no trailing dot
    wants_ipv4: bool
    wants_address: bool
    identifier: int
    recursion_desired: bool
    question: bytes  # echoed exactly, since some resolvers randomise the case and check it


def parse_query(data: bytes) -> Query:
    """Whatever follows the question, such as EDNS, is ignored."""
    if len(data) < _HEADER.size:
        raise ValueError("the DNS query is cut short")
    identifier, flags, questions, *_ = _HEADER.unpack_from(data)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("not a DNS query with one question")
    name, end = _read_name(data)
    if len(data) < end + 4:
        raise ValueError("the DNS query is cut short")
    kind, family = struct.unpack_from("!2H", data, end)
    return Query(
        name=name,
        wants_ipv4=family == _INTERNET and kind == _A,
        wants_address=family == _INTERNET and kind in (_A, _AAAA),
        identifier=identifier,
        recursion_desired=bool(flags & _RECURSION_DESIRED),
        question=data[_HEADER.size : end + 4],
    )


def answer(query: Query, address: str | None) -> bytes:
    """Says that the name exists, with the IPv4 `address` if there is one and the query asks for it."""
    if address is None or not query.wants_ipv4:
        return _reply(query, _NO_ERROR)
    # A lifetime of zero, so that no cache outlives a change of rules.
    record = struct.pack("!3HIH", _NAME_IN_QUESTION, _A, _INTERNET, 0, 4) + socket.inet_pton(socket.AF_INET, address)
    return _reply(query, _NO_ERROR, record)


def no_such_name(query: Query) -> bytes:
    return _reply(query, _NO_SUCH_NAME)


def _reply(query: Query, code: int, *records: bytes) -> bytes:
    flags = _RESPONSE | _RECURSION_AVAILABLE | (_RECURSION_DESIRED if query.recursion_desired else 0) | code
    return _HEADER.pack(query.identifier, flags, 1, len(records), 0, 0) + query.question + b"".join(records)


def _read_name(data: bytes) -> tuple[str, int]:
    labels: list[bytes] = []
    position = _HEADER.size
    while position < min(len(data), _HEADER.size + _MAX_NAME):
        length = data[position]
        position += 1
        if length == 0:
            return b".".join(labels).decode("latin-1"), position
        label = data[position : position + length]
        # A dot inside a label would give two different names the same text.
        if length > _MAX_LABEL or b"." in label:
            raise ValueError("a DNS label is compressed or contains a dot")
        labels.append(label)
        position += length
    raise ValueError("the DNS name is cut short or too long")

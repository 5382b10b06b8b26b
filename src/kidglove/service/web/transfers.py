"""envd's `/files`: downloads and uploads, in constant memory."""

import asyncio
import posixpath
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kidglove.service.problems import Problem, unsupported
from kidglove.service.sandboxes import Run
from kidglove.service.service import Service
from kidglove.service.web import access
from kidglove.service.web.answers import Streamed
from kidglove.service.web.fields import checked, read_body

_LABEL_HEADER = "x-metadata-"
# Labels are extended attributes, for which ext4 has one block a file.
_LONGEST_LABEL_NAME, _ROOM_FOR_LABELS, _LABEL_OVERHEAD = 200, 3800, 40
_QUOTED_NAME = re.compile(rb';\s*filename="((?:[^"\\]|\\.)*)"', re.IGNORECASE)
_NAME_ESCAPE = re.compile(rb'\\([\\"])|%(22|0[1-9A-F]|1[0-9A-F])')
_PIECE = 1 << 18
_LONGEST_PART_HEAD = 1 << 14
_MOST_FILES = 10_000
_MOST_WRAPPING = 8 << 20
# A sandbox chooses the content, so no browser may take it for a page of this server's.
_DOWNLOAD_HEADERS = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
}

Piece = str | bytes | None  # the name of a file that begins, some of its content, or its end


async def _download(service: Service, request: Request) -> Response:
    run = await _admitted(service, request, "read")
    first = await run.call("read_file", path=_needed(_query(request, "path")), user=_user(request))
    ref = first.optional("ref", int)
    if ref is None:
        return Response(first.data, headers=_DOWNLOAD_HEADERS)

    async def content() -> AsyncGenerator[bytes, None]:
        yield first.data
        while data := await run.read(ref):
            yield data

    return Streamed(content(), lambda: run.release(ref), _DOWNLOAD_HEADERS)


async def _upload(service: Service, request: Request) -> Response:
    run = await _admitted(service, request, "write")
    try:
        path, user, labels = _query(request, "path"), _user(request), _labels(request)
    except Problem:
        with suppress(Problem):  # A client that is still sending may lose the answer.
            await read_body(request, _PIECE)
        raise
    written: list[dict[str, Any]] = []
    ref = 0
    try:
        async for piece in _pieces(request):
            if isinstance(piece, str):
                if len(written) >= (1 if path else _MOST_FILES):
                    raise Problem(400, f"one request can write {_MOST_FILES:,} files, or one if it names a path")
                opened = await run.call("write_file", path=_needed(path or piece), user=user, labels=labels, more=True)
                ref, whole = opened.get("ref", int), opened.get("path", str)
                written.append({"name": posixpath.basename(whole), "type": "file", "path": whole, "metadata": labels})
            elif piece is None:
                await run.call("finish", ref=ref)
                await run.release(ref)
            else:
                await run.call("write", piece, ref=ref)
    finally:
        await run.release(ref)
    await run.confirm()
    return JSONResponse(written)


async def _admitted(service: Service, request: Request, operation: str) -> Run:
    if "signature" in request.query_params:
        return await access.run_by_signature(service, request, operation)
    return await access.run_by_token(service, request)


def _user(request: Request) -> str | None:
    """Only from the query, which a signature covers."""
    return _query(request, "username") or None


def _labels(request: Request) -> dict[str, str]:
    """Checked here, since the sandbox would find out only after it has emptied the file."""
    headers = request.headers.items()
    labels = {name.removeprefix(_LABEL_HEADER): value for name, value in headers if name.startswith(_LABEL_HEADER)}
    size = sum(len(name) + len(value.encode()) + _LABEL_OVERHEAD for name, value in labels.items())
    if size > _ROOM_FOR_LABELS or any(len(name) > _LONGEST_LABEL_NAME for name in labels):
        raise Problem(
            400,
            f"a file's metadata can take {_ROOM_FOR_LABELS} bytes, with {_LABEL_OVERHEAD} more counted for each name,"
            f" and a name {_LONGEST_LABEL_NAME}",
        )
    return labels


def _query(request: Request, name: str) -> str:
    return checked(request.query_params.get(name, ""), name)


def _needed(path: str) -> str:
    if not path:
        raise Problem(400, "the file's path is missing")
    return path


async def _pieces(request: Request) -> AsyncIterator[Piece]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise unsupported("any Content-Encoding but gzip")
    body = _inflated(request.stream()) if encoding == "gzip" else request.stream()
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() == b"multipart/form-data":
        form = Form(options.get(b"boundary", b""))
        async for data in body:
            for piece in form.feed(data):
                yield piece
        form.end()
    else:
        yield ""
        async for data in body:
            yield data
        yield None


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    try:
        async for data in body:
            rest = data
            while (piece := inflater.decompress(rest, _PIECE)) or inflater.unconsumed_tail:
                rest = inflater.unconsumed_tail
                if inflater.unused_data:
                    break
                yield piece
                await asyncio.sleep(0)  # One read can grow a thousandfold, and others wait meanwhile.
            if inflater.unused_data:
                raise zlib.error
        if not inflater.eof:
            raise zlib.error
    except zlib.error:
        raise Problem(400, "the body is not one whole gzip stream") from None


class Form:
    """Splits a multipart form into the pieces of its `file` fields. No I/O."""

    def __init__(self, boundary: bytes) -> None:
        self._pieces: list[Piece] = []
        self._head = b""
        self._wrapping = 0  # bytes that are no file's content, and so count against no disk limit
        self._in_file = self._is_whole = False
        try:
            if not boundary:
                raise ValueError
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._add_to_head,
                    "on_header_value": self._add_to_head,
                    "on_header_end": lambda: self._add_to_head(b"\n", 0, 1),
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_content,
                    "on_part_end": self._end_part,
                    "on_end": self._note_end,
                },
            )
        except ValueError:
            raise Problem(400, "the form has no usable boundary") from None

    def feed(self, data: bytes) -> list[Piece]:
        try:
            self._parser.write(data)
        except (FormParserError, ValueError):
            raise Problem(400, "the form is malformed") from None
        pieces, self._pieces = self._pieces, []
        self._wrapping += len(data) - sum(len(piece) for piece in pieces if isinstance(piece, bytes))
        if self._wrapping > _MOST_WRAPPING:
            raise Problem(400, f"the form holds over {_MOST_WRAPPING >> 20} MiB besides its files")
        return pieces

    def end(self) -> None:
        if not self._is_whole:
            raise Problem(400, "the form is cut off")

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _LONGEST_PART_HEAD:
            raise ValueError

    def _begin_part(self) -> None:
        lines, self._head = self._head.split(b"\n"), b""
        disposition = next((line for line in lines if line.lower().startswith(b"content-disposition")), b"")
        options = parse_options_header(disposition)[1]
        self._in_file = options.get(b"name") == b"file"
        if self._in_file:
            name = options.get(b"filename", b"")
            if quoted := _QUOTED_NAME.search(disposition):
                # The library would cut a name that looks like a Windows path, and leave a client's %22 for a quote.
                name = _NAME_ESCAPE.sub(lambda found: found[1] or bytes.fromhex(found[2].decode()), quoted[1])
            self._pieces.append(checked(name.decode(), "a file's name"))

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self._pieces.append(bytes(data[start:end]))

    def _end_part(self) -> None:
        if self._in_file:
            self._pieces.append(None)

    def _note_end(self) -> None:
        self._is_whole = True


ROUTES = [("GET", "/files", _download), ("POST", "/files", _upload)]

"""A snapshot as one file: in checked frames, a section of JSON and then a tar of each part, as a single layer."""

from __future__ import annotations

import json
import os
import stat
import tarfile
import zlib
from contextlib import ExitStack, closing
from hashlib import sha256

from kidglove.errors import KidgloveError
from kidglove.host.nodes import OPAQUE, extents
from kidglove.storage.layers import privileged, tar
from kidglove.storage.layers.extract import Allowance, extract
from kidglove.storage.layers.manifest import Layer, Manifest, is_word
from kidglove.storage.layers.snapshot_store import Draft
from kidglove.storage.layers.tar import malformed
from kidglove.storage.layers.walk import Entry, closed_after, opened_layers, walk
from kidglove.text import printable

_MOST_PARTS = 256
_LATEST = 2**34  # a date that can still be printed
# A socket means nothing without its process, so it goes as a whiteout: all it still does is hide what is beneath.
_KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}

_KIND = b"kidglove snapshot "
FIRST_LINE = _KIND + b"1\n"
FRAME = 1 << 20


def export(path: str, manifest: Manifest, parts: dict[str, tuple[str, ...]]) -> None:
    """A file appears whole or not at all. A pipe is written directly."""
    about = {
        "created": manifest.created,
        "needs_workspace": manifest.needs_workspace or manifest.workspace is not None,
        "image": manifest.image,
        "parts": list(parts),
    }
    direct = os.path.exists(path) and not os.path.isfile(path)
    real = os.path.realpath(path)  # Otherwise a link, such as /dev/stdout, would itself be replaced.
    draft = path if direct else os.path.join(os.path.dirname(real), f".snapshot-{os.urandom(6).hex()}.draft")
    try:
        file = os.open(draft, os.O_WRONLY | (0 if direct else os.O_CREAT | os.O_EXCL), 0o600)
        try:
            privileged.call(_write, json.dumps(about).encode(), list(parts.values()), descriptors=[file])
            if not direct:
                os.fsync(file)
                os.replace(draft, real)
        finally:
            os.close(file)
            if not direct and os.path.lexists(draft):
                os.unlink(draft)
    except OSError as error:
        raise KidgloveError(f"cannot export to {printable(path)}: {error.strerror}") from None


def load(path: str, draft: Draft) -> Manifest:
    with ExitStack() as stack:
        try:
            file = os.open(path, os.O_RDONLY)
            stack.callback(os.close, file)
            reader = FrameReader(file)
        except OSError as error:
            raise KidgloveError(f"cannot read {printable(path)}: {error.strerror}") from None
        manifest = _about(reader.read(FRAME))
        reader.end_section()
        layers = {part: draft.new_layer() for part in manifest.parts}
        counts = privileged.call(_read, reader.digest, [tree for _, tree in layers.values()], descriptors=[file])
    parts = {part: (Layer(layers[part][0], *count),) for part, count in zip(layers, counts, strict=True)}
    return manifest._replace(parts=parts)


def _about(text: bytes) -> Manifest:
    """An archive names no host folder: it only says whether it sat on one."""
    try:
        about = json.loads(text)
        created, needs_workspace, image, parts = (about[k] for k in ("created", "needs_workspace", "image", "parts"))
        if (
            0 <= created < _LATEST
            and isinstance(needs_workspace, bool)
            and (image is None or is_word(image))
            and isinstance(parts, list)
            and all(map(is_word, parts))
            and len(set(parts)) == len(parts) <= _MOST_PARTS
        ):
            return Manifest(float(created), None, needs_workspace, image, dict.fromkeys(parts, ()))
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise tar.malformed("has a description that makes no sense")


def _read(file: int, digest: bytes, trees: list[str]) -> list[tuple[int, int]]:
    reader, allowance, counts = FrameReader(file, digest), Allowance(), []
    for tree in trees:
        counts.append(extract(reader, tree, allowance=allowance))
        reader.end_section()
    reader.end()
    return counts


def _write(file: int, about: bytes, chains: list[tuple[str, ...]]) -> None:
    writer = FrameWriter(file)
    writer.write(about)
    writer.end_section()
    for chain in chains:
        with opened_layers(chain) as layers:
            _write_part(writer, layers)
        writer.write(tar.END)
        writer.end_section()


def _write_part(writer: FrameWriter, layers: list[int]) -> None:
    folders: list[str] = []
    first_names: dict[tuple[int, int], str] = {}
    with closing(walk(layers)) as steps:
        for entry in steps:
            if entry is None:
                folders.pop()
                continue
            path = "/".join([*folders, entry.name or "."])
            member = _member(entry, path)
            if entry.kind == stat.S_IFDIR:
                folders.append(entry.name or ".")
            elif entry.status.st_nlink > 1 and entry.kind in _KINDS:
                first = first_names.setdefault((entry.status.st_dev, entry.status.st_ino), path)
                if first != path:
                    member = member._replace(kind=tarfile.LNKTYPE, target=first, attributes={})
            if member.kind == tarfile.REGTYPE:
                _write_file(writer, entry, member)
            else:
                writer.write(tar.header(member))


def _member(entry: Entry, path: str) -> tar.Member:
    status = entry.status
    return tar.Member(
        path,
        _KINDS.get(entry.kind, tarfile.CHRTYPE),
        stat.S_IMODE(status.st_mode),
        (status.st_uid, status.st_gid),
        status.st_mtime_ns,
        entry.attributes() | ({OPAQUE: b"y"} if entry.opaque else {}),
        entry.target() if entry.kind == stat.S_IFLNK else "",
    )


def _write_file(writer: FrameWriter, entry: Entry, member: tar.Member) -> None:
    with closed_after(entry.open()) as file:
        stretches = tuple(extents(file, entry.status.st_size))
        writer.write(tar.header(member._replace(size=entry.status.st_size, extents=stretches)))
        for start, length in stretches:
            for offset in range(start, start + length, FRAME):
                wanted = min(FRAME, start + length - offset)
                if len(data := os.pread(file, wanted, offset)) != wanted:
                    raise KidgloveError("a file of the snapshot changed while it was exported: take it again")
                writer.write(data)
        writer.write(tar.padding(sum(length for _, length in stretches)))


# The envelope of an exported snapshot: a first line, then sections of compressed frames.
# A frame is its length in four bytes, that much zlib data, and the SHA-256 of the previous digest, the length and the
# data. An empty frame ends a section. No byte is handed on before its digest has been checked.


class FrameWriter:
    def __init__(self, file: int) -> None:
        self._file = file
        self._digest = self._put(FIRST_LINE)
        self._waiting = bytearray()

    def write(self, data: bytes) -> None:
        self._waiting += data
        while len(self._waiting) >= FRAME:
            self._flush()

    def end_section(self) -> None:
        if self._waiting:
            self._flush()
        self._frame(b"")

    def _flush(self) -> None:
        self._frame(zlib.compress(self._waiting[:FRAME], 1))
        del self._waiting[:FRAME]

    def _frame(self, packed: bytes) -> None:
        frame = len(packed).to_bytes(4, "little") + packed
        self._digest = sha256(self._digest + frame).digest()
        self._put(frame + self._digest)

    def _put(self, data: bytes) -> bytes:
        done = 0
        while done < len(data):
            done += os.write(self._file, data[done:])
        return data


class FrameReader:
    """Reads nothing ahead, so between sections another can take over, given `digest`."""

    def __init__(self, file: int, digest: bytes | None = None) -> None:
        self._file = file
        self._data, self._offset, self._ended = b"", 0, False
        self.digest = digest or self._first_line()

    def read(self, size: int) -> bytes:
        """Empty at the end of a section."""
        if self._offset >= len(self._data) and not self._ended:
            self._data, self._offset = self._frame(), 0
            self._ended = not self._data
        piece = self._data[self._offset : self._offset + size]
        self._offset += len(piece)
        return piece

    def end_section(self) -> None:
        if self.read(FRAME).strip(b"\0") or self.read(FRAME).strip(b"\0") or self.read(1):
            raise malformed("has more in it than it should")
        self._ended = False

    def end(self) -> None:
        if os.read(self._file, 1):
            raise malformed("has more in it than it should")

    def _first_line(self) -> bytes:
        line = self._take(len(FIRST_LINE))
        if not line.startswith(_KIND):
            raise KidgloveError("that file is not a snapshot: give one that `kidglove snapshot export` wrote")
        if line != FIRST_LINE:
            raise KidgloveError("that snapshot is in a format that this kidglove does not know: upgrade kidglove")
        return line

    def _frame(self) -> bytes:
        prefix = self._exactly(4)
        length = int.from_bytes(prefix, "little")
        if length > 2 * FRAME:
            raise malformed("has been altered")
        packed = self._exactly(length)
        self.digest = sha256(self.digest + prefix + packed).digest()
        if self._exactly(len(self.digest)) != self.digest:
            raise malformed("has been altered")
        if not packed:
            return b""
        inflater = zlib.decompressobj()
        try:
            data = inflater.decompress(packed, FRAME + 1)
        except zlib.error:
            data = b""
        if not inflater.eof or not 0 < len(data) <= FRAME:
            raise malformed("has a frame that makes no sense")
        return data

    def _exactly(self, size: int) -> bytes:
        if len(data := self._take(size)) < size:
            raise malformed("is cut off")
        return data

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (piece := os.read(self._file, size - len(data))):
            data += piece
        return data

"""The archives that one tenant has sent for COPY. They are only ever unpacked inside a sandbox."""

import hashlib
import os
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from kidglove.errors import KidgloveError
from kidglove.service.problems import Problem
from kidglove.storage.images.unpacking import Expanded
from kidglove.text import excerpt
from kidglove.training.task_files import MOST_FILES, File, Files, with_folders

LARGEST = 256 << 20  # packed or not: a build holds one in memory
_MOST_BYTES = 2 << 30
_MOST_UPLOADS = 1000
_AT_ONCE = 32
_LONGEST_PATH, _DEEPEST = 1024, 100


class Upload(NamedTuple):
    path: str
    digest: str  # The client's hash is only a name, so the cache of steps goes by this.
    size: int


class Uploads:
    """The oldest make room for new ones."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._kept: dict[str, Upload] = {}
        self._bytes = self._arriving = 0

    def get(self, name: str) -> Upload | None:
        if upload := self._kept.pop(name, None):
            self._kept[name] = upload
        return upload

    async def receive(self, name: str, chunks: AsyncIterator[bytes]) -> None:
        if self._arriving >= _AT_ONCE:
            raise Problem(429, f"a tenant can send {_AT_ONCE} uploads at once", retry_after=1)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        path, digest, size = f"{self._folder}/{os.urandom(16).hex()}", hashlib.sha256(), 0
        self._arriving += 1
        try:
            with open(path, "xb") as file:
                async for chunk in chunks:
                    size, self._bytes = size + len(chunk), self._bytes + len(chunk)
                    if size > LARGEST:
                        raise Problem(413, f"an upload can have at most {LARGEST >> 20} MiB: copy it in parts")
                    self._make_room()
                    digest.update(chunk)
                    file.write(chunk)
        except BaseException:
            self._remove(Upload(path, "", size))
            raise
        finally:
            self._arriving -= 1
        if replaced := self._kept.pop(name, None):
            self._remove(replaced)
        self._kept[name] = Upload(path, digest.hexdigest(), size)

    def _make_room(self) -> None:
        while self._bytes > _MOST_BYTES or len(self._kept) >= _MOST_UPLOADS:
            if not self._kept:
                raise Problem(429, f"a tenant can send {_MOST_BYTES >> 30} GiB of uploads at once", retry_after=1)
            self._remove(self._kept.pop(next(iter(self._kept))))

    def _remove(self, upload: Upload) -> None:
        self._bytes -= upload.size
        with suppress(FileNotFoundError):
            os.unlink(upload.path)


def files_in(upload: Upload) -> Files:
    found: dict[str, File] = {}
    room = LARGEST
    try:
        with (
            open(upload.path, "rb") as packed,
            Expanded(packed, LARGEST) as plain,
            tarfile.open(fileobj=plain, mode="r|") as archive,
        ):
            for count, member in enumerate(archive):
                room -= abs(member.size)  # A sparse file is larger than its part of the archive.
                if room < 0 or count >= MOST_FILES:
                    raise KidgloveError(f"the upload holds over {LARGEST >> 20} MiB or {MOST_FILES:,} files")
                if (path := _checked(member.name)) != ".":
                    found[path] = file = _file(archive, member, path, found)
                    room -= len(file.content) * member.islnk()
    except FileNotFoundError:
        raise KidgloveError("its upload has made room for newer ones: build again") from None
    except (tarfile.TarError, ValueError, RecursionError):
        raise KidgloveError("the upload is not a whole tar archive: build again with force_upload") from None
    folders: set[str] = set()
    for path in found:  # A deep path brings many folders that the archive need not list.
        while (path := posixpath.dirname(path)) and path not in folders:
            folders.add(path)
        if len(folders) > MOST_FILES or room < 0:
            raise KidgloveError(f"the upload holds over {LARGEST >> 20} MiB or {MOST_FILES:,} folders")
    return with_folders(found.values())


def _checked(name: str) -> str:
    path = posixpath.normpath(name)
    if path.partition("/")[0] in ("", "..") or "\0" in path or len(path) > _LONGEST_PATH or path.count("/") > _DEEPEST:
        raise KidgloveError(f"in the upload, '{excerpt(name)}' is too long or leads out of its folder")
    return path


def _file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, earlier: dict[str, File]) -> File:
    mode = member.mode & 0o777
    if member.isdir():
        return File(path, stat.S_IFDIR | mode)
    if member.issym():
        return File(path, stat.S_IFLNK | 0o777, os.fsencode(member.linkname))
    if member.islnk() and (same := earlier.get(posixpath.normpath(member.linkname))):
        return same._replace(path=path)
    if member.isreg() and (content := archive.extractfile(member)):
        return File(path, stat.S_IFREG | mode, content.read())
    raise KidgloveError(f"in the upload, '{excerpt(path)}' is not a file, a folder or a link: leave it out")

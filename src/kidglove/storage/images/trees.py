"""Work on an image's files, which may have any mode and owner, and so is done through `privileged.call`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kidglove.core.linux import mounts
from kidglove.storage.images import compression
from kidglove.storage.layers import copying, extract, privileged
from kidglove.storage.layers.walk import FOLDER, Entry, walk

_MOST_FILES = 2_000_000  # in one layer


def unpack(archive: str, tree: str, most: int) -> str:
    """Make `tree` a layer in overlayfs form. Returns the digest of the archive's plain bytes."""
    os.mkdir(tree)
    return privileged.call(_unpack, archive, tree, most)


def flatten(layers: list[str], tree: str, *, is_lowest: bool) -> None:
    """Make `tree` of hard links to what the layers, topmost first, add up to."""
    os.mkdir(tree)
    privileged.call(_flatten, layers, tree, is_lowest)


def make_folder(tree: str, path: str, mode: int) -> None:
    """If it is missing. `path` is absolute and normalised."""
    privileged.call(_make_folder, tree, path, mode)


def suit_one_id(tree: str) -> None:
    """apt would download as the user _apt, who cannot exist."""
    privileged.call(_add_file, tree, "etc/apt/apt.conf.d", "00kidglove", b'APT::Sandbox::User "root";\n')


def size(folder: str) -> int:
    return privileged.call(_size, folder)


def remove(folders: list[str]) -> None:
    for folder in folders:
        privileged.remove(folder)


def _unpack(archive: str, tree: str, most: int) -> str:
    with open(archive, "rb") as packed, compression.Expanded(packed, most) as plain:
        extract.extract(plain, tree, whiteouts=extract.oci_whiteouts, allowance=extract.Allowance(most, _MOST_FILES))
        return plain.finish()


def _make_folder(tree: str, path: str, mode: int) -> None:
    folder = os.open(tree, FOLDER)
    try:
        for name in path[1:].split("/"):
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
                os.chmod(name, mode, dir_fd=folder)
            parent, folder = folder, os.open(name, FOLDER, dir_fd=folder)
            os.close(parent)
    except OSError:
        pass  # A link, most likely, which only a command inside may follow.
    finally:
        os.close(folder)


def _add_file(tree: str, path: str, name: str, content: bytes) -> None:
    """Only if the folder is there, with no link on the way, and the name is free."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, top := os.open(tree, FOLDER))
        stack.callback(os.close, folder := mounts.open_beneath(top, path))
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
            file.write(content)


def _flatten(layers: list[str], tree: str, is_lowest: bool) -> None:
    if layers:
        copying.merge(layers, tree, copying.Manner(link_files=True))
    if is_lowest:  # Nothing is left for a whiteout to hide.
        with _entries(tree) as entries:
            for entry in entries:
                if entry.whiteout:
                    os.unlink(entry.name, dir_fd=entry.parent)
    os.chmod(tree, 0o755)


def _size(folder: str) -> int:
    with _entries(folder) as entries:
        return sum({each.status.st_ino: each.status.st_size for each in entries if each.kind == stat.S_IFREG}.values())


@contextmanager
def _entries(folder: str) -> Iterator[Iterator[Entry]]:
    top = os.open(folder, FOLDER)
    steps = walk([top])
    try:
        yield filter(None, steps)
    finally:
        steps.close()
        os.close(top)

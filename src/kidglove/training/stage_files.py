"""Reading what `COPY --from` takes. Init does it, since an image that only carries files may have no programs."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kidglove.errors import TaskError
from kidglove.sandbox.results import FileInfo
from kidglove.sandbox.sandbox import Sandbox
from kidglove.training.dockerfile import matches
from kidglove.training.task_files import MOST_BYTES, MOST_FILES, File, Files, with_folders

_KINDS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
_WILDCARD = re.compile(r"[*?\[]")
_MOST_LINKS = 40
_NOT_THE_IMAGES = ("/proc", "/sys", "/dev")


def matching(stage: Sandbox, sources: Sequence[str]) -> Files:
    """With paths from the root. A link that is named is followed, and one within a folder is kept."""
    found, room = list[File](), MOST_BYTES
    for source in sources:
        for path in _paths(stage, "/", posixpath.normpath(f"/{source}").strip("/").split("/")):
            top = _followed(stage, path)
            for each in [top, *(_beneath(stage, top.path) if top.kind == "folder" else ())]:
                room -= each.size
                if room < 0 or len(found) >= MOST_FILES:
                    raise TaskError(f"one COPY --from takes at most 1 GiB and {MOST_FILES:,} files: use several")
                if each.kind in _KINDS:
                    name = posixpath.normpath(posixpath.join(path, posixpath.relpath(each.path, top.path)))
                    is_file = each.kind == "file"
                    content = stage.read_file(each.path, user="root") if is_file else os.fsencode(each.link or "")
                    found.append(File(name.lstrip("/"), _KINDS[each.kind] | each.mode, content))
    return with_folders(each for each in found if each.path)


def _beneath(stage: Sandbox, folder: str) -> Iterator[FileInfo]:
    if folder != "/":
        yield from stage.list(folder, recursive=True, user="root")
        return
    for each in stage.list(folder, user="root"):
        if each.path not in _NOT_THE_IMAGES:
            yield each
            yield from _beneath(stage, each.path) if each.kind == "folder" else ()


def _paths(stage: Sandbox, above: str, names: list[str]) -> Iterator[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        if not names:
            _followed(stage, above)
            yield above
        elif _WILDCARD.search(names[0]):
            for each in stage.list(above, user="root"):
                if matches(names[0], each.name):
                    yield from _paths(stage, posixpath.join(above, each.name), names[1:])
        else:
            yield from _paths(stage, posixpath.join(above, names[0]), names[1:])


def _followed(stage: Sandbox, path: str) -> FileInfo:
    for _ in range(_MOST_LINKS):
        if (found := stage.stat(path, user="root")).link is None:
            return found
        path = posixpath.join(posixpath.dirname(path), found.link)
    raise FileNotFoundError

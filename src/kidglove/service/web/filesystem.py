"""envd's `filesystem.Filesystem`: entries, folders and watches."""

import posixpath
import secrets
import stat
from collections.abc import AsyncGenerator
from contextlib import aclosing

from kidglove.sandbox.local.streams import Entry
from kidglove.service.problems import Problem
from kidglove.service.sandboxes import Watcher
from kidglove.service.telemetry import timestamp
from kidglove.service.web.connect import Call, Message, Stream, or_quiet, streaming_out, unary
from kidglove.service.web.fields import Fields

MOST_WATCHERS = 32
_KINDS = {
    stat.S_IFDIR: "d",
    stat.S_IFLNK: "L",
    stat.S_IFBLK: "D",
    stat.S_IFCHR: "Dc",
    stat.S_IFIFO: "p",
    stat.S_IFSOCK: "S",
}


def _permissions(mode: int) -> str:
    """As Go writes them: a letter for each thing that is special, and then nine."""
    special = ((stat.S_ISUID, "u"), (stat.S_ISGID, "g"), (stat.S_ISVTX, "t"))
    letters = _KINDS.get(stat.S_IFMT(mode), "") + "".join(letter for bit, letter in special if mode & bit)
    return (letters or "-") + stat.filemode(stat.S_IFREG | mode & 0o777)[1:]


def _info(entry: Entry) -> Message:
    """As in envd, a link has the type of what it leads to, and one that leads nowhere is its own target."""
    is_link = stat.S_ISLNK(entry.mode)
    mode = entry.mode_behind or entry.mode
    kind = "DIRECTORY" if stat.S_ISDIR(mode) else "SYMLINK" if stat.S_ISLNK(mode) else "FILE"
    return {
        "name": posixpath.basename(entry.path) or "/",
        "type": f"FILE_TYPE_{kind}",
        "path": entry.path,
        "size": str(entry.size),
        "mode": mode & 0o777,
        "permissions": _permissions(entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": timestamp(entry.modified),
        "metadata": entry.labels,
        **({"symlinkTarget": entry.destination or entry.path, "isSymlink": True} if is_link else {}),
    }


async def _one(call: Call, action: str, path: str, destination: str = "") -> Message:
    entries = await call.run.act(action, path, call.user, to=destination)
    return {"entry": _info(entries[0])} if entries else {}


async def _stat(call: Call, asked: Fields) -> Message:
    try:
        return await _one(call, "stat", asked.text("path") or "")
    except NotADirectoryError as error:
        raise Problem(404, f"{error.filename}: No such file or directory") from None


async def _make_folder(call: Call, asked: Fields) -> Message:
    path = asked.required("path")
    try:
        return await _one(call, "make_folder", path)
    except NotADirectoryError as error:
        await _one(call, "stat", path)  # which fails alike if the file is further up
        raise Problem(400, f"path already exists but it is not a directory: {error.filename}") from None


async def _move(call: Call, asked: Fields) -> Message:
    return await _one(call, "move", asked.required("source"), asked.required("destination"))


async def _remove(call: Call, asked: Fields) -> Message:
    return await _one(call, "remove", asked.required("path"))


async def _list(call: Call, asked: Fields) -> Message:
    depth = asked.whole("depth", 0, 2**32) or 1
    entries = await call.run.act("list", asked.text("path") or "", call.user, depth=depth)
    return {"entries": [_info(entry) for entry in entries]}


async def _begin_watch(call: Call, asked: Fields) -> Watcher:
    wants_entries, recursive = bool(asked.truth("includeEntry")), bool(asked.truth("recursive"))
    opened = await call.run.call("watch", path=asked.text("path") or "", user=call.user, recursive=recursive)
    return Watcher(call.run, opened.get("ref", int), opened.get("path", str), wants_entries=wants_entries)


def _event(watcher: Watcher, change: Entry) -> Message:
    name = change.path.removeprefix(watcher.folder).lstrip("/")
    entry = {"entry": _info(change)} if watcher.wants_entries and change.mode else {}
    return {"name": name, "type": f"EVENT_TYPE_{change.change.upper() or 'UNSPECIFIED'}", **entry}


async def _watch(call: Call, asked: Fields) -> Stream:
    run, watcher = call.run, await _begin_watch(call, asked)

    async def events() -> AsyncGenerator[Message, None]:
        yield {"start": {}}
        async with aclosing(or_quiet(watcher.changes, call.timeout)) as heard:
            async for changes in heard:
                if changes is None:
                    yield {"keepalive": {}}
                for change in changes or ():
                    yield {"filesystem": _event(watcher, change)}

    return events(), lambda: run.release(watcher.ref)


async def _create_watcher(call: Call, asked: Fields) -> Message:
    run, name = call.run, secrets.token_hex(8)
    watcher = await _begin_watch(call, asked)
    if len(run.watchers) >= MOST_WATCHERS:
        await run.release(watcher.ref)
        raise Problem(429, f"a sandbox can have {MOST_WATCHERS} watchers: stop one")
    run.watchers[name] = watcher
    run.spawn(watcher.collect())
    return {"watcherId": name}


async def _watcher_events(call: Call, asked: Fields) -> Message:
    watcher = _named(call, asked)
    return {"events": [_event(watcher, change) for change in watcher.take()]}


async def _remove_watcher(call: Call, asked: Fields) -> Message:
    watcher = _named(call, asked)
    del call.run.watchers[asked.required("watcherId")]
    await call.run.release(watcher.ref)
    return {}


def _named(call: Call, asked: Fields) -> Watcher:
    if watcher := call.run.watchers.get(asked.required("watcherId")):
        return watcher
    raise Problem(404, "there is no such watcher: it was stopped, or the sandbox has been paused since")


ROUTES = [
    ("POST", "/filesystem.Filesystem/Stat", unary(_stat)),
    ("POST", "/filesystem.Filesystem/MakeDir", unary(_make_folder)),
    ("POST", "/filesystem.Filesystem/Move", unary(_move)),
    ("POST", "/filesystem.Filesystem/Remove", unary(_remove)),
    ("POST", "/filesystem.Filesystem/ListDir", unary(_list)),
    ("POST", "/filesystem.Filesystem/WatchDir", streaming_out(_watch)),
    ("POST", "/filesystem.Filesystem/CreateWatcher", unary(_create_watcher)),
    ("POST", "/filesystem.Filesystem/GetWatcherEvents", unary(_watcher_events)),
    ("POST", "/filesystem.Filesystem/RemoveWatcher", unary(_remove_watcher)),
]

"""Bringing a store up to date, and keeping it small. The caller has entered it."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from kidglove.errors import KidgloveError
from kidglove.host import sessions
from kidglove.storage.changes import change_store, flushing, host_rights
from kidglove.storage.changes.change_store import ChangeStore

MOST_APPLIES = 10
MOST_BYTES = 1 << 30  # for all but the latest apply
_RESERVE = 8 << 20
LONGEST_KEPT_NS = 30 * 24 * 3600 * 10**9


def recover(store: ChangeStore) -> None:
    """Finish or roll back what was interrupted. No sandbox can have that change, as each comes through here."""
    if any(not name.endswith((".done", ".kept")) for name in os.listdir(store.applies)):
        try:
            host_rights.call(conclude, store)
        except OSError as error:
            raise KidgloveError(
                f"an apply or undo is unfinished ({error.strerror}): put that right, and `kidglove diff` finishes it"
                " or rolls it back"
            ) from None


def conclude(store: ChangeStore) -> None:
    from kidglove.storage.changes import applying, journal, reverting

    for each in journal.journals(store.applies):
        if each.state == journal.PREPARING:
            change_store.drop(each.folder)
        elif each.state == journal.APPLYING:
            reverting.roll_back(store, each.load())
        elif each.state == journal.APPLIED:
            applying.finish(store, each.load())
        elif each.state == journal.UNDOING:
            reverting.finish_undo(store, each.load())
    _remove_dropped(store.applies)


def settle(store: ChangeStore, id: str, *, keep_empty: bool = False) -> int:
    """Count the paths that differ in a change that the caller has claimed."""
    release_reserve(store, id)
    count = host_rights.call(_settle, store, id)
    if not count and not keep_empty:
        discard(store, id)
    elif count:
        flushing.secure(store.change(id))
    return count


def take_reserve(folder: str) -> None:
    """So that a run which fills the disk leaves room to end it, and to apply or mend its change."""
    with suppress(OSError), open(f"{folder}/reserve", "wb") as file:
        room = os.fstatvfs(file.fileno())
        os.posix_fallocate(file.fileno(), 0, min(_RESERVE, room.f_bavail * room.f_frsize // 4))


def release_reserve(store: ChangeStore, id: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{store.change(id)}/reserve")


def require_whole(store: ChangeStore, id: str) -> None:
    if flushing.is_cut_off(store.change(id)):
        raise KidgloveError(
            f"the machine went down before the pending change {id} was saved, so its files may be incomplete: "
            "take what you need from `kidglove diff`, then `kidglove discard` it"
        )
    flushing.secure(store.change(id))  # what a killed run left


def _settle(store: ChangeStore, id: str) -> int:
    names = os.listdir(f"{store.change(id)}/upper")
    if not names and not os.path.exists(f"{store.change(id)}/baseline.json"):
        return 0
    if not os.path.isdir(store.workspace):
        return len(names)
    from kidglove.storage.changes import baseline

    return baseline.settle(store.change(id))


def discard(store: ChangeStore, id: str) -> None:
    change_store.drop(store.change(id))
    sweep(store)


def trim(store: ChangeStore) -> int:
    """Forget the applies that are too many, too large or too old, and count them."""
    from kidglove.storage.changes import journal

    count = size = 0
    for age, each in enumerate(reversed(journal.journals(store.applies))):
        if each.state not in (journal.DONE, journal.KEPT):
            continue
        size += sum(entry.stat().st_blocks * 512 for entry in os.scandir(each.folder)) if age else 0
        if age >= MOST_APPLIES or size > MOST_BYTES or time.time_ns() - int(each.time_ns) > LONGEST_KEPT_NS:
            change_store.drop(each.folder)
            count += 1
    sweep(store)
    return count


def sweep(store: ChangeStore) -> None:
    host_rights.call(_sweep, store)


def _sweep(store: ChangeStore) -> None:
    """Whatever has no change.json was cut short while it was being made or dropped."""
    for name in os.listdir(store.changes):
        folder = store.change(name)
        if change_store.is_id(name) and os.path.exists(f"{folder}/change.json"):
            _remove_dropped(folder)
        else:
            _remove(folder)


def _remove_dropped(folder: str) -> None:
    for name in os.listdir(folder):
        if name.endswith(".dropped"):
            _remove(f"{folder}/{name}")


def _remove(folder: str) -> None:
    sessions.remove_tree(folder)
    if os.path.exists(folder) and os.geteuid() != 0 and not host_rights.are_borrowed():
        raise PermissionError(folder)  # It holds files of the sandbox's other users.

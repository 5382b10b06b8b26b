"""The extra user ids that a host may lend to an ordinary user, in /etc/subuid and /etc/subgid."""

from __future__ import annotations

import _thread
import os

from kidglove.core import helpers, operations
from kidglove.core.linux import numbers
from kidglove.core.monitor import Monitor, PlanError
from kidglove.core.wire import record
from kidglove.errors import KidgloveError, SandboxError
from kidglove.text import printable, shell_word

_NEEDED = 65535
# Never PATH, which may lead into a workspace.
_SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/local/bin", "/run/wrappers/bin")
# The second call fails where a namespace can be made but carries no rights, as on Ubuntu 24.04.
_UNSHARE = record("unshare", numbers.NEW_USER) + record("unshare", numbers.NEW_MOUNT)
_GIVE = record("open_file", "users", "", "/proc/self/ns/user", os.O_RDONLY) + record("give", "users")

_lock = _thread.allocate_lock()
_outcome: int | str | None = None


def subordinate_namespace() -> int | None:
    """A user namespace in which 0 is this user and 1 to 65535 are its subordinate ids. Do not close the descriptor."""
    outcome = _made_once()
    return outcome if isinstance(outcome, int) else None


def why_one_user() -> str:
    """Why there is no such namespace, and the fix. Empty where several users are possible, as they are for root."""
    outcome = _made_once()
    return outcome if isinstance(outcome, str) else ""


def own_namespace() -> int | None:
    """A new user namespace in which 0 is this user, and nobody else exists. None if the host refuses it."""
    monitor = Monitor.start()
    try:
        plan = operations.unshare_as_self(0, os.geteuid(), os.getegid(), as_root=True)
        return monitor.run(operations.VERSION + plan + _GIVE, returned=1)[0]
    except (PlanError, EOFError):
        return None
    finally:
        _end(monitor)


def _made_once() -> int | str:
    global _outcome  # noqa: PLW0603
    if os.geteuid() == 0:
        return ""
    with _lock:
        if _outcome is None:
            try:
                _outcome = _create()
            except KidgloveError as error:
                _outcome = str(error)
            except OSError as error:  # It may pass, so it is not remembered.
                raise SandboxError(f"cannot set up this user's subordinate ids: {printable(str(error))}") from None
        return _outcome


def _create() -> int:
    maps = {"uid": _id_map("uid", os.geteuid()), "gid": _id_map("gid", os.getegid())}
    programs = {kind: _program(f"new{kind}map") for kind in maps}
    monitor = Monitor.start()
    try:
        monitor.run(operations.VERSION + _UNSHARE)
        assert monitor.pid
        for kind, triples in maps.items():
            _write_map(programs[kind], monitor.pid, kind, triples)
        return monitor.run(_GIVE, returned=1)[0]
    except (PlanError, EOFError):
        raise KidgloveError("this host does not allow user namespaces: run `kidglove doctor`") from None
    finally:
        _end(monitor)


def _end(monitor: Monitor) -> None:
    """Wait until it has gone: a delegated cgroup can be made ready only while it holds no second process."""
    pid, monitor.pid = monitor.pid, None
    monitor.close()
    assert pid
    _reap(pid)


def _id_map(kind: str, own: int) -> list[int]:
    """Triples of an id inside, an id outside and a count."""
    import pwd

    user = os.geteuid()
    try:
        name = pwd.getpwuid(user).pw_name
    except KeyError:
        raise KidgloveError(f"user {user} is not in /etc/passwd, so it has no subordinate ids: add it") from None
    try:
        with open(f"/etc/sub{kind}", errors="replace") as file:
            ranges = ranges_of(file.read(), (name, str(user)), own)
    except OSError:
        ranges = []
    values, inside = [0, own, 1], 1
    for first, count in ranges:
        if taken := min(count, _NEEDED + 1 - inside):
            values += [inside, first, taken]
            inside += taken
    if inside <= _NEEDED:
        raise KidgloveError(
            f"/etc/sub{kind} gives {printable(name)} {inside - 1} of the {_NEEDED} ids that are needed: run "
            f"`sudo usermod --add-sub{kind}s FIRST-LAST {shell_word(name)}` with an unused range of 65536"
        )
    return values


def ranges_of(table: str, owners: tuple[str, ...], own: int) -> list[tuple[int, int]]:
    """Each range's first id and count. The kernel refuses a map with overlaps, so those are passed over."""
    taken = [(own, 1)]
    for line in table.splitlines():
        owner, *values = line.strip().split(":")
        if owner in owners and len(values) == 2 and all(text.isdecimal() and len(text) <= 10 for text in values):
            first, count = map(int, values)
            if count and all(first + count <= start or start + size <= first for start, size in taken):
                taken.append((first, count))
    return taken[1:]


def _program(name: str) -> str:
    for folder in _SYSTEM_FOLDERS:
        if os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    raise KidgloveError(f"{name} is not installed: install the package uidmap (shadow-utils on Fedora)")


def _write_map(program: str, process: int, kind: str, values: list[int]) -> None:
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as complaints:
        try:
            pid = _spawn([program, str(process), *map(str, values)], stderr=writing)
        finally:
            os.close(writing)
        _reap(pid)
        # The map is the evidence: an application that ignores SIGCHLD never learns an exit status.
        with open(f"/proc/{process}/{kind}_map") as written:
            if not written.read():
                os.set_blocking(reading, False)
                said = printable((complaints.read(4096) or b"").decode(errors="replace").strip())
                raise KidgloveError(f"{program} failed ({said}): it must be setuid root, and free to gain privileges")


def _spawn(argv: list[str], *, stderr: int) -> int:
    silenced = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(2)]
    return helpers.spawn_in_session(argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, stderr, 2), *silenced])


def _reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass


def _after_fork() -> None:
    """The namespace is as good in the child. Only the lock may have been left taken."""
    global _lock  # noqa: PLW0603
    _lock = _thread.allocate_lock()


os.register_at_fork(after_in_child=_after_fork)

"""The extra user ids that a host may lend to an ordinary user, in /etc/subuid and /etc/subgid."""

from __future__ import annotations

import _thread
import os

from kidglove.core import helpers, wire
from kidglove.errors import KidgloveError, SandboxError
from kidglove.text import printable, shell_word

_NEEDED = 65535
# Never PATH, which may lead into a workspace.
_SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/local/bin", "/run/wrappers/bin")
# The second call fails where a namespace can be made but carries no rights, as on Ubuntu 24.04.
_HOLDER = (
    "from kidglove.core.linux import namespaces as n; import os; "
    "n.unshare(n.USER); n.unshare(n.MOUNT); os.write(0, b'.'); os.read(0, 1)"
)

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


def python_running(code: str) -> tuple[list[str], dict[str, str]]:
    """The command of a fresh interpreter that may create user namespaces wherever the launcher's may."""
    argv, env = helpers.command()
    start = f"import sys; sys.path.append(sys.argv[1]); {code}"
    return [*argv[: argv.index("-c") + 1], start, helpers.PACKAGE_PARENT], env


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
    ours, theirs = wire.pair()
    holder = 0
    try:
        try:
            holder = _spawn(*python_running(_HOLDER), stream=0, descriptor=theirs.fileno())
        finally:
            theirs.close()
        if not ours.recv(1):
            raise KidgloveError("this host does not allow user namespaces: run `kidglove doctor`")
        try:
            for kind, numbers in maps.items():
                _write_map(programs[kind], holder, kind, numbers)
            return os.open(f"/proc/{holder}/ns/user", os.O_RDONLY)
        finally:
            wire.send(ours, b"")  # Closing would not do: a fork of this process may hold the socket too.
    finally:
        ours.close()
        if holder:
            _reap(holder)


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
    numbers, inside = [0, own, 1], 1
    for first, count in ranges:
        if taken := min(count, _NEEDED + 1 - inside):
            numbers += [inside, first, taken]
            inside += taken
    if inside <= _NEEDED:
        raise KidgloveError(
            f"/etc/sub{kind} gives {printable(name)} {inside - 1} of the {_NEEDED} ids that are needed: run "
            f"`sudo usermod --add-sub{kind}s FIRST-LAST {shell_word(name)}` with an unused range of 65536"
        )
    return numbers


def ranges_of(table: str, owners: tuple[str, ...], own: int) -> list[tuple[int, int]]:
    """Each range's first id and count. The kernel refuses a map with overlaps, so those are passed over."""
    taken = [(own, 1)]
    for line in table.splitlines():
        owner, *numbers = line.strip().split(":")
        if owner in owners and len(numbers) == 2 and all(text.isdecimal() and len(text) <= 10 for text in numbers):
            first, count = map(int, numbers)
            if count and all(first + count <= start or start + size <= first for start, size in taken):
                taken.append((first, count))
    return taken[1:]


def _program(name: str) -> str:
    for folder in _SYSTEM_FOLDERS:
        if os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    raise KidgloveError(f"{name} is not installed: install the package uidmap (shadow-utils on Fedora)")


def _write_map(program: str, holder: int, kind: str, numbers: list[int]) -> None:
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as complaints:
        try:
            pid = _spawn([program, str(holder), *map(str, numbers)], {}, stream=2, descriptor=writing)
        finally:
            os.close(writing)
        _reap(pid)
        # The map is the evidence: an application that ignores SIGCHLD never learns an exit status.
        with open(f"/proc/{holder}/{kind}_map") as written:
            if not written.read():
                os.set_blocking(reading, False)
                said = printable((complaints.read(4096) or b"").decode(errors="replace").strip())
                raise KidgloveError(f"{program} failed ({said}): it must be setuid root, and free to gain privileges")


def _spawn(argv: list[str], env: dict[str, str], *, stream: int, descriptor: int) -> int:
    silenced = [(os.POSIX_SPAWN_OPEN, other, os.devnull, os.O_RDWR, 0) for other in range(3) if other != stream]
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, stream), *silenced]
    return helpers.spawn_in_session(argv, env, file_actions=actions)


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

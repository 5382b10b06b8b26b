"""What an owner asks of a keeper, as plain data."""

from __future__ import annotations

import marshal

from kidglove.core.linux.cgroups import Parent
from kidglove.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOST_NAME = "kidglove"
# Root's commands run as these host ids, which lie above every range that useradd and systemd hand out.
SHIFTED_IDS = range(0x7A000000, 0x7A010000)
# The names of the steps whose failure the owner acts on.
IDMAP_STEP = "translating file owners"
NAMESPACE_STEP = "creating namespaces"

# What an owner can ask of a running keeper.
COVER = "cover"
LEND = "lend"  # descriptors of these namespaces, and then of the scratch filesystem
SCRATCH_ONLY = "scratch"  # descriptors of the named folders in that filesystem
HITS = "hits"  # how often each cgroup's limit has been hit
LENT_NAMESPACES = ("user", "net", "ipc", "uts", "pid_for_children")


def scratch_name(target: str) -> str:
    """Of its folder in the scratch filesystem. It follows from the target, so that a borrower finds the same one."""
    return target.replace("%", "%%").replace("/", "%")[-255:]


HOST = "host"  # a file or folder of the host
DEVICE = "device"  # a device of the host
SCRATCH = "scratch"  # an empty folder in memory, or the overlay of the same target
LAYERED = "layered"  # a folder of the host, beneath the overlay of the same target
SKELETON = "skeleton"  # a read-only folder that holds nothing but other mounts
FILE = "file"  # a read-only file with the given content
LINK = "link"  # a symbolic link to `source`
TERMINALS = "terminals"  # a private set of pseudo-terminals


LOCK = "lock"  # read-only
UNLOCK = "unlock"  # writable again, beneath a lock
MASK = "mask"  # read-only, showing other content or, without any, unreadable
PIN = "pin"  # a folder that cannot be renamed or removed


class ProtectiveMount(Record):
    """A restriction on one path within a share."""

    kind: str
    path: str
    content: bytes | None = None


LISTENER = "listener"  # a listening TCP socket
DATAGRAMS = "datagrams"  # a bound UDP socket
OUTGOING = "outgoing"  # a TCP socket that is yet to be connected
WAKE = b"!"


class Port(Record):
    """A socket within the sandbox's network, which the proxy outside will hold."""

    kind: str
    address: str
    number: int


class Wiring(Record):
    """What must be in a sandbox's network before its first command."""

    listeners: tuple[Port, ...] = ()
    local_networks: tuple[str, ...] = ()  # addresses and blocks that lead to those listeners
    name_pool: str | None = None  # the block that names resolve to


class Overlay(Record):
    """A writable layer over read-only ones, in overlayfs's `userxattr` form."""

    target: str
    folder: str  # holds `upper` and an empty `work`
    layers: tuple[str, ...]  # topmost first
    host_folder: str | None = None  # beneath the layers
    personal: bool = False  # whether that is the user's own


class Mount(Record):
    kind: str
    target: str
    source: str = ""
    content: bytes = b""
    writable: bool = False
    personal: bool = False  # the user's own files, which stay theirs when root is shifted
    create: bool = True  # False: the target lies in a host folder, and must exist


class Budget(Record):
    cgroups: tuple[tuple[Parent, float], ...] = ()
    watched_memory: int | None = None
    watched_pids: int | None = None
    user_tasks: int | None = None
    processors: tuple[int, ...] = ()
    largest_file: int | None = None


# Folders of a runtime's stage.
VIEW = "/view"  # the sandbox's files
EXCHANGE = "/exchange"  # `Runtime.exchange`
SAVED = "/saved"  # `Spec.memory`
MEMORY = "memory"  # the folder within the exchange that `Runtime.save` fills


class Runtime(Record):
    """A program that runs the guest, and joins its own standard input and output to the guest's."""

    name: str
    argv: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = (("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),)
    stage: tuple[Mount, ...] = ()  # all that it sees
    protective_mounts: tuple[ProtectiveMount, ...] = ()  # on the stage
    covers_proc: bool = False  # It is the host's user 0, and need not mount a /proc, which covers would forbid.
    seccomp: bytes = b""  # for the runtime, where `Plan.seccomp` is for commands
    settings: tuple[tuple[str, object], ...] = ()  # further ones for the guest
    timeout: float = 60.0  # for the guest to answer
    exchange: str | None = None  # a host folder that it may write. What it leaves there is untrusted.
    save: tuple[str, ...] = ()  # a command that saves its memory
    why_no_save: str | None = None
    resume: tuple[str, ...] = ()  # what takes its place, if saving ends it
    pipes: tuple[int, ...] = ()  # If the owner starts it instead: from it and to it. The descriptors follow the plan.


class Plan(Record):
    budget: Budget
    mounts: tuple[Mount, ...] = ()  # none: no namespaces
    protective_mounts: tuple[ProtectiveMount, ...] = ()
    wiring: Wiring = Wiring()
    scratch_size: int = 0
    overlays: tuple[Overlay, ...] = ()
    shift: bool = False
    subordinate: bool = False  # The descriptor of a user namespace with subordinate ids follows the plan.
    as_root: bool = False  # Commands are user 0, whoever the owner is.
    capabilities: int = 0  # which they keep, within their user namespace
    landlock_abi: int = 0  # 0: no Landlock
    landlock_rules: tuple[tuple[str, int], ...] = ()
    seccomp: bytes = b""  # none: no confinement at all
    runtime: Runtime | None = None
    joins: str = ""  # the cgroups' name of the sandbox whose lent descriptors follow the plan

    def suits_spare(self, *, is_root: bool) -> bool:
        """Whether it needs just the namespaces that a spare keeper has made."""
        is_usual = bool(self.mounts) and not (self.runtime or self.joins or self.subordinate)
        return is_usual and (self.shift if is_root else not self.as_root)


class Failure(Record):
    step: str
    code: int
    reason: str


class StepError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class step:
    """Names what was being done, should it fail."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError):
            where = f"{error.filename}: " if isinstance(error.filename, str) else ""
            raise StepError(Failure(self._name, error.errno or 0, f"{where}{error.strerror}"))


def failure_of(error: Exception) -> Failure:
    return error.failure if isinstance(error, StepError) else Failure("starting", 0, repr(error))


_RECORDS: dict[str, type[Record]] = {
    kind.__name__: kind
    for kind in (Mount, Budget, Runtime, Plan, ProtectiveMount, Overlay, Port, Wiring, Parent, Failure)
}
_FLAT = frozenset((Mount, ProtectiveMount, Port))  # These come by the dozen, and hold no other record.


def encode(value: object) -> bytes:
    """Only for the owner, the keeper and a guest that has not yet run a command: they trust each other."""
    return marshal.dumps(_flatten(value))


def decode(data: bytes) -> Any:
    return _rebuild(marshal.loads(data))


def rehearse_decoding() -> None:
    """In a fresh fork, this copies the pages that reading the real plan will write to."""
    decode(encode(Plan(Budget(), tuple(Mount(FILE, f"/{number}") for number in range(40)))))


def _flatten(value: object) -> Any:
    if isinstance(value, Record):
        fields = vars(value)
        if type(value) not in _FLAT:
            fields = {name: _flatten(field) for name, field in fields.items()}
        return [type(value).__name__, fields]
    return tuple(map(_flatten, value)) if isinstance(value, tuple) else value


def _rebuild(value: Any) -> Any:
    if type(value) is list:
        name, fields = value
        record = object.__new__(kind := _RECORDS[name])
        if kind not in _FLAT:
            fields = {name: _rebuild(field) for name, field in fields.items()}
        object.__setattr__(record, "__dict__", fields)
        return record
    return tuple(map(_rebuild, value)) if type(value) is tuple else value

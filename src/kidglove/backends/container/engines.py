"""How Docker and Podman are spoken to, and what each says that it can do."""

from __future__ import annotations

import io
import json
import os
import resource
import stat
import subprocess
import tarfile
from abc import ABC, abstractmethod

from kidglove.backends.nested import installed
from kidglove.core.linux.settings import read_setting
from kidglove.errors import SandboxError
from kidglove.host.sessions import name_for
from kidglove.record import Record
from kidglove.text import printable

_TIMEOUT = 60.0
_LOCAL = "unix://"
_DOCKERS_SOCKET = "/var/run/docker.sock"
_MOST_PIDS = "/proc/sys/kernel/pid_max"
_OF_PODMAN = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


class Abilities(Record):
    limits: frozenset[str]  # It would accept the others too, with only a warning.
    is_rootless: bool  # A container's root is then the client.


_abilities: dict[tuple[str, ...], Abilities] = {}
_seen_images: set[tuple[str, str]] = set()  # (daemon, image). Asking takes a tenth of a start.


class Engine(ABC):
    name: str

    def why_unusable(self) -> str | None:
        return None if installed(self.name) else f"install {self.name} in /usr/bin or /usr/local/bin"

    @abstractmethod
    def client(self) -> tuple[str, ...]:
        """What every command line begins with."""

    @abstractmethod
    def flags(self) -> tuple[str, ...]:
        """For `run`, beyond those that both engines take."""

    @abstractmethod
    def root(self, folder: str, links: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
        """The last arguments before the command. `folder` holds nothing but those links and places to mount on."""

    def restore_root(self, links: tuple[tuple[str, str], ...]) -> bool:
        """Whether what `root` named had gone, and is now there again."""
        return False

    @abstractmethod
    def _ask_abilities(self) -> Abilities: ...

    def environment(self) -> dict[str, str]:
        return {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}

    def abilities(self) -> Abilities:
        if (key := self.client()) not in _abilities:
            try:
                _abilities[key] = self._ask_abilities()
            except (ValueError, KeyError, TypeError):
                raise SandboxError(f"`{self.name} info` did not answer as {self.name} does") from None
        return _abilities[key]

    def call(self, *words: str, given: bytes = b"") -> bytes:
        argv = [*self.client(), *words]
        try:
            done = subprocess.run(
                argv, input=given, capture_output=True, env=self.environment(), cwd="/", timeout=_TIMEOUT
            )
        except subprocess.TimeoutExpired:
            raise SandboxError(f"`{self.name} {words[0]}` did not answer within {_TIMEOUT:g} s") from None
        if done.returncode:
            said = printable(done.stderr.decode(errors="replace").strip()[-500:])
            raise SandboxError(f"`{self.name} {words[0]}` failed: {said}")
        return done.stdout


class Docker(Engine):
    name = "docker"

    def __init__(self) -> None:
        self._host = os.environ.get("DOCKER_HOST") or _LOCAL + _DOCKERS_SOCKET

    def why_unusable(self) -> str | None:
        if not self._host.startswith(f"{_LOCAL}/"):  # It is not shown, since it may hold a password.
            return "DOCKER_HOST must be a local socket, unix:///PATH: another machine does not have your files"
        if reason := super().why_unusable():
            return reason
        path = self._host.removeprefix(_LOCAL)
        if os.access(path, os.W_OK) and stat.S_ISSOCK(os.stat(path).st_mode):
            return None
        return f"{printable(path)} is not a socket that you may use: start Docker, or name its socket in DOCKER_HOST"

    def client(self) -> tuple[str, ...]:
        # The user's configuration could choose another machine, and would pass on the logins of proxies.
        return installed(self.name) or self.name, "--config", "/nonexistent", "--host", self._host

    def flags(self) -> tuple[str, ...]:
        return ("--userns=host",)

    def root(self, folder: str, links: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
        """Docker takes no folder as the root, so the links become an image."""
        image = _image_of(links)
        if (self._host, image) not in _seen_images:
            self.restore_root(links)
            _seen_images.add((self._host, image))
        return (image,)

    def restore_root(self, links: tuple[tuple[str, str], ...]) -> bool:
        if is_missing := not self.call("images", "--quiet", _image_of(links)).strip():
            self.call("import", "-", _image_of(links), given=_archive(links))
        return is_missing

    def _ask_abilities(self) -> Abilities:
        info = json.loads(self.call("info", "--format", "{{json .}}"))
        if errors := info.get("ServerErrors"):
            raise SandboxError(f"Docker did not answer: {printable(str(errors[0]))}")
        stated = {"memory": info["MemoryLimit"], "pids": info["PidsLimit"], "cpus": info["CpuCfsQuota"]}
        return Abilities(
            limits=frozenset(name for name, holds in stated.items() if holds and info["CgroupDriver"] != "none"),
            is_rootless="name=rootless" in (info["SecurityOptions"] or ()),
        )


class Podman(Engine):
    name = "podman"

    def client(self) -> tuple[str, ...]:
        return installed(self.name) or self.name, "--remote=false", "--default-mounts-file", os.devnull

    def environment(self) -> dict[str, str]:
        return super().environment() | {name: os.environ[name] for name in _OF_PODMAN if name in os.environ}

    def flags(self) -> tuple[str, ...]:
        # Left alone, it asks for more than the host may allow.
        most = {
            "nofile": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "nproc": min(resource.getrlimit(resource.RLIMIT_NPROC)[1] % 2**63, int(read_setting(_MOST_PIDS))),
        }
        return (
            *("--userns=host", "--pid=private", "--uts=private", "--systemd=false"),
            *("--read-only-tmpfs=false", "--http-proxy=false", "--env-host=false", "--passwd=false"),
            "--detach-keys=",  # It looks for them even without a terminal.
            *(f"--ulimit={name}={amount}:{amount}" for name, amount in most.items()),
        )

    def root(self, folder: str, links: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
        return "--rootfs", folder

    def _ask_abilities(self) -> Abilities:
        host = json.loads(self.call("info", "--format", "json"))["host"]
        is_rootless = bool(host["security"]["rootless"])
        has_cgroups = not is_rootless or (host["cgroupVersion"], host["cgroupManager"]) == ("v2", "systemd")
        controllers = (host["cgroupControllers"] or ()) if has_cgroups else ()
        names = {"memory": "memory", "pids": "pids", "cpu": "cpus"}
        return Abilities(frozenset(names[each] for each in controllers if each in names), is_rootless)


def _image_of(links: tuple[tuple[str, str], ...]) -> str:
    return f"localhost/kidglove-empty:1-{name_for(repr(links))}"


def _archive(links: tuple[tuple[str, str], ...]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for path, target in links:
            entry = tarfile.TarInfo(path[1:])
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return data.getvalue()

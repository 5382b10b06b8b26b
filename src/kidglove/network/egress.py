"""One sandbox's egress, as its client sees it. The proxy hears of the sandbox only once there is a need."""

from __future__ import annotations

import os
import select
import sys
import threading
import time

from kidglove.core import helpers, wire
from kidglove.core.helpers import Child
from kidglove.core.plan import WAKE
from kidglove.core.posix import IS_LINUX, NO_SIGNAL, socket
from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.host import roots
from kidglove.network import wiring
from kidglove.network.wiring import LONGEST_MESSAGE, NO, YES, ProxySettings
from kidglove.policy.hosts import may_inspect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from kidglove.host.audit import Log
    from kidglove.network.injection import Secret
    from kidglove.network.parent import Parents
    from kidglove.policy.hosts import Narrowing, Network, Rule
    from kidglove.policy.model import Policy

_TIMEOUT = 60.0
_HOST_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir")
_MOST_RESTARTS, _RESTART_SPELL = 3, 60.0  # so many in so many seconds
_GONE = "the proxy has ended, so this sandbox's network is closed"


class Egress:
    """`sandbox_writable` are the host's folders that sandboxes write to.

    With `approve`, traffic for a host that is merely unlisted waits while it is called, on a thread of its own, with
    the `--allow-host` value that would grant it. True lets it through once. For a lasting answer, call `grant` first.
    """

    def __init__(
        self,
        policy: Policy,
        log: Log,
        sandbox_writable: Sequence[str],
        approve: Callable[[str], bool] | None = None,
        secrets: tuple[Secret, ...] = (),
        *,
        refusals_file: str | None = None,
        root_files: Sequence[str] = (),
    ) -> None:
        self._sandbox_writable, self._refusals_file = sandbox_writable, refusals_file
        self._added_roots = self._authority_key = b""
        self._restarted: list[float] = []
        self._published: dict[int, int] = {}
        self._approve = approve
        self._answerer: _Answerer | None = None
        self._granted: list[Rule] = []
        self._narrowing: Narrowing | None = None
        self._policy = policy
        self._log = log
        self._lock = threading.RLock()
        self._control: socket.socket | None = None
        self._handed_over = self._closed = self._in_setup = False
        self._failure: str | None = None
        self._host_environment = {name: os.environ[name] for name in os.environ if name.lower() in _HOST_VARIABLES}
        self._parents: Parents | None = None
        self._inspects = may_inspect(policy.network, policy.credentials) or bool(approve)  # A preset may be granted.
        self.wiring = wiring.wiring_for(policy.network)
        self.secrets = secrets
        if policy.credentials and not secrets:
            from kidglove.network.injection import fetch_secrets

            self.secrets = fetch_secrets(policy.credentials, sandbox_writable)
        self.trust_bundle = b""
        self._channel, self.monitors_end = wire.pair(socket.SOCK_SEQPACKET)
        try:
            if policy.network.allow or policy.network.setup or self._inspects or approve:
                self._find_parents()
            if policy.network.allow or policy.network.setup or self._inspects or refusals_file:
                self._added_roots = roots.added(root_files, sandbox_writable)
                # A CA has to be in place before the first command.
                authority = self._hand_over() if self._inspects else b""
                self.trust_bundle = roots.bundle(roots.added(root_files) + authority)
            if not (self._handed_over or IS_LINUX):
                self._hand_over()  # Waiting for the need takes epoll.
            if not self._handed_over:
                _watcher.watch(self._channel.fileno(), self._wake)
        except BaseException:
            self.close()
            raise

    def variables(self, bundle_path: str) -> dict[str, str]:
        variables = dict(wiring.PROXY_VARIABLES)
        if self._approve:
            variables |= wiring.SLOW_RESOLVER
        if self.trust_bundle:
            variables |= dict.fromkeys(roots.VARIABLES, bundle_path)
        for credential in self._policy.credentials:
            variables |= {name: f"{wiring.PROXY_URL}{wiring.ROUTES}{name}" for name, _ in credential.base_urls}
        return variables | {
            secret.name: secret.placeholder.decode() for secret in self.secrets if secret.name.isidentifier()
        }

    def set_setup(self, is_on: bool) -> None:
        """Switching it off returns once every open connection is closed."""
        with self._lock:
            self._in_setup = is_on
            if self._control:
                self._ask("setup", is_on)

    def network(self) -> Network:
        """With what has been granted."""
        return self._policy.network._replace(allow=(*self._policy.network.allow, *self._granted))

    def ports(self) -> set[int]:
        """Those on which the proxy may listen inside."""
        return {port for rule in (*self.network().allow, *self._policy.network.setup) for port in rule.ports}

    def check_grant(self, rules: Sequence[Rule]) -> None:
        if any(rule.limits_requests() for rule in rules) and not self._inspects:
            hosts = " ".join(dict.fromkeys(f"--allow-host {rule.host}" for rule in rules))
            raise PolicyError(
                "methods and paths, which keep a preset from publishing, need a CA from the sandbox's start. Put the"
                f" rule in its policy, or allow every request: {hosts}"
            )

    def grant(self, rule: Rule) -> None:
        """Count the rule as an entry of `network.allow`, until it has been revoked as often as granted."""
        self.check_grant((rule,))
        with self._lock:
            if self._closed:
                return
            self._find_parents()
            # NO_PROXY leads past the proxy to loopback, so such a rule needs its listener at once.
            if not self._handed_over and wiring.loopback_listeners((rule,)):
                self._hand_over()
            self._set_granted([*self._granted, rule])

    def revoke(self, rule: Rule) -> None:
        """Returns once the connections that only it allowed are closed. The policy's own rules stay."""
        with self._lock:
            if rule in self._granted:
                self._granted.remove(rule)
                try:
                    self._set_granted(self._granted)
                except SandboxError:
                    pass  # The proxy has gone, and its connections with it.

    def narrow(self, narrowing: Narrowing) -> None:
        """In place of the last one. Returns once the connections that it forbids are closed."""
        with self._lock:
            self._narrowing = narrowing
            if self._handed_over:
                self._ask("narrowing", narrowing)

    def publish(self, port: int, host_port: int) -> int:
        with self._lock:
            if not self._handed_over:
                self._hand_over()
            bound: int = self._ask("publish", port, host_port)
            self._published[bound] = port
            return bound

    def refusals(self, since: float) -> list[tuple[str, str, str]]:
        """(target, reason, fix) for those made after `since` on the monotonic clock, or not yet reported."""
        with self._lock:
            found: list[tuple[str, str, str]] = []
            if self._control:
                try:
                    found = self._ask("refusals", since)
                except SandboxError as error:
                    self._failure = str(error)
            failure, self._failure = self._failure, None
            return found + ([("the network", failure, "start a new sandbox")] if failure else [])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.monitors_end.close()
            self._release_channel()
            if self._control:
                try:
                    self._ask("close")  # so that published ports are free on return
                except SandboxError:
                    pass
                self._drop_control()

    def _set_granted(self, rules: list[Rule]) -> None:
        if self._handed_over:
            is_running = self.monitors_end.fileno() < 0
            self._ask("granted", tuple(dict.fromkeys(rules)), is_running)
        self._granted = rules

    def _find_parents(self) -> None:
        """Call before anything is allowed. Until then, a mistake in the host's variables does not matter."""
        if self._parents is None and any(name.lower().endswith("_proxy") for name in self._host_environment):
            from kidglove.network.parent import Parents

            self._parents = Parents.named_in(self._host_environment)
            if self._handed_over:
                self._ask("parents", self._parents)

    def _settings(self) -> ProxySettings:
        from kidglove.network.injection import SourceSetting
        from kidglove.network.parent import Parents

        is_renewable = any(each.is_renewable for each in self._policy.credentials)
        host = self._host_environment
        trusted = [os.path.abspath(path) if path else None for path in map(host.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))]
        return ProxySettings(
            network=self._policy.network,
            credentials=self._policy.credentials,
            secrets=self.secrets,
            wiring=self.wiring,
            log=self._log,
            parents=self._parents or Parents(),
            trusted_file=trusted[0],
            trusted_folder=trusted[1],
            added_roots=self._added_roots,
            source_setting=SourceSetting.here(self._sandbox_writable) if is_renewable else SourceSetting(),
            inspects=self._inspects,
            refusals_file=self._refusals_file,
            authority_key=self._authority_key,
            restarts=len(self._restarted),
            setup=self._in_setup,
            granted=tuple(dict.fromkeys(self._granted)),
            narrowing=self._narrowing,
        )

    def _wake(self) -> None:
        with self._lock:
            if self._closed or self._handed_over:
                return
            try:
                # The channel is also readable once the monitor has gone.
                if self._channel.recv(1, socket.MSG_DONTWAIT) == WAKE:
                    self._hand_over()
            except BlockingIOError:
                _watcher.watch(self._channel.fileno(), self._wake)
            except (KidgloveError, OSError) as error:
                self._failure = str(error)
                self._release_channel()

    def _hand_over(self) -> bytes:
        """Returns the certificate of the sandbox's CA, if it needs one."""
        self._handed_over = True
        self._control, theirs = wire.pair()
        self._control.settimeout(_TIMEOUT)
        ends = [theirs]
        try:
            if self._approve:
                line, far_end = wire.pair(socket.SOCK_SEQPACKET if IS_LINUX else socket.SOCK_DGRAM)
                ends.append(far_end)
                self._answerer = _Answerer(line, self._approve)
            _watcher.forget(self._channel.fileno())
            proxy.send(theirs.fileno(), self._channel.fileno(), *(end.fileno() for end in ends[1:]))
            self._proxy_pid = proxy.start()
        finally:
            for end in ends:
                end.close()
        control = self._control
        opened: tuple[bytes, bytes] = self._ask("open", self._settings())
        authority, self._authority_key = opened
        if IS_LINUX:
            _watcher.watch(control.fileno(), lambda: self._replace_proxy(control), select.EPOLLRDHUP)
        return authority

    def _replace_proxy(self, control: socket.socket) -> bool:
        """It has ended. A new one would not know how much of an upload budget is spent."""
        with self._lock:
            if self._control is not control:
                return False
            self._drop_control()
            network = self._policy.network
            is_frequent = sum(when > time.monotonic() - _RESTART_SPELL for when in self._restarted) >= _MOST_RESTARTS
            has_budget = any(rule.upload is not None for rule in (*network.allow, *network.setup))
            try:
                if self._closed or is_frequent or has_budget or not IS_LINUX:
                    raise SandboxError(_GONE)
                self._restarted.append(time.monotonic())
                self._log.write("proxy_restarted")
                proxy.await_end(self._proxy_pid)
                _drain(self._channel)  # of answers to the last one's questions
                self._hand_over()
                self._ask("granted", tuple(dict.fromkeys(self._granted)), True)
                for host_port, port in self._published.items():
                    self._ask("publish", port, host_port)
            except (KidgloveError, OSError) as error:
                self._failure = str(error)
                if not self._control:
                    self._release_channel()
            return self._control is not None

    def _release_channel(self) -> None:
        if self._channel.fileno() >= 0:
            _watcher.forget(self._channel.fileno())
            self._channel.close()

    def _ask(self, op: str, *arguments: object) -> Any:
        import pickle  # Both ends are ours, and no byte from a sandbox is ever unpickled.

        if self._control is None:
            raise SandboxError(_GONE)
        try:
            wire.send(self._control, pickle.dumps((op, arguments)))
            problem, answer = pickle.loads(wire.receive(self._control))
        except BaseException as error:
            if isinstance(error, ConnectionError | EOFError) and op != "open" and self._replace_proxy(self._control):
                return self._ask(op, *arguments)
            self._release_channel()
            self._drop_control()  # Hanging up closes the sandbox's network, which is the safe state.
            if isinstance(error, OSError | EOFError):
                raise SandboxError(_GONE) from None
            raise
        if problem:
            raise SandboxError(problem)
        return answer

    def _drop_control(self) -> None:
        if self._answerer:
            self._answerer.close()
        if self._control:
            _watcher.forget(self._control.fileno())
            try:
                self._control.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
            self._control.close()
            self._control = None


def _drain(channel: socket.socket) -> None:
    try:
        while channel.recv(1, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        pass


class _Answerer:
    """Hands each of the proxy's questions to a callback, on a thread of its own.

    It ends when the proxy hangs up, or on `close`. Neither waits for a callback.
    """

    def __init__(self, line: socket.socket, decide: Callable[[str], bool]) -> None:
        self._line = line
        self._decide = decide
        self._lock = threading.Lock()  # so that no thread uses the descriptor's number after it is closed
        threading.Thread(target=self._listen, name="kidglove-questions", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            try:
                self._line.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def _listen(self) -> None:
        try:
            while entry := self._line.recv(LONGEST_MESSAGE):
                threading.Thread(target=self._answer, args=(entry,), name="kidglove-answer", daemon=True).start()
        except OSError:
            pass
        finally:
            with self._lock:
                self._line.close()

    def _answer(self, entry: bytes) -> None:
        answer = NO
        try:
            if self._decide(entry.decode()):
                answer = YES
        finally:
            with self._lock:
                try:
                    self._line.send(answer + entry, NO_SIGNAL)
                except OSError:
                    pass  # The sandbox has closed meanwhile.


# This client's proxy process, and the thread that waits for a sandbox to need it.


def process_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables of a process that runs the `main` of this module."""
    start = f"import sys; sys.path += sys.argv[1:]; from {module} import main; main()"
    # Not our own sys.path, which may begin in the workspace: this process will hold the secrets.
    site = sys.modules.get("site")
    user_packages = [site.USER_SITE] if site and site.ENABLE_USER_SITE else []
    argv = [sys.executable, "-P", "-s", "-c", start, helpers.PACKAGE_PARENT, *user_packages]
    return argv, helpers.least_environment()


class _ReadWatcher:
    """Calls a function, once, when a descriptor becomes readable, or at another event."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._poller: select.epoll | None = None
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, descriptor: int, callback: Callable[[], object], event: int = select.POLLIN) -> None:
        with self._lock:
            if self._poller is None:
                self._poller = select.epoll()
                threading.Thread(target=self._run, args=(self._poller,), name="kidglove-egress", daemon=True).start()
            self._callbacks[descriptor] = callback
            self._poller.register(descriptor, event | select.EPOLLONESHOT)

    def forget(self, descriptor: int) -> Callable[[], object] | None:
        with self._lock:
            callback = self._callbacks.pop(descriptor, None)
            if callback and self._poller:
                self._poller.unregister(descriptor)
            return callback

    def _run(self, poller: select.epoll) -> None:
        while True:
            for descriptor, _ in poller.poll(maxevents=1):
                if callback := self.forget(descriptor):
                    callback()
                callback = None  # or it would keep a closed sandbox's objects alive


proxy = Child(lambda: process_command("kidglove.network.proxy"))
_watcher = _ReadWatcher()
os.register_at_fork(after_in_child=_watcher.reset)

"""One sandbox's parts, put together and taken apart in order. The public classes are thin layers over this."""

from __future__ import annotations

import os
import threading

from kidglove.backends.registry import backend_for
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import environment, sessions
from kidglove.network.egress import Egress
from kidglove.policy.layers import FULL_ACCESS, NEVER
from kidglove.sandbox.local.audit_log import AuditLog
from kidglove.sandbox.local.context import MountContext
from kidglove.sandbox.local.origin import needs_layers
from kidglove.sandbox.local.setup_phase import SetupPhase
from kidglove.sandbox.local.state import State
from kidglove.sandbox.local.takeover import TakeoverLock
from kidglove.sandbox.local.view import FilesystemView
from kidglove.sandbox.results import Denial
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from kidglove.approval.questions import Approver
    from kidglove.backends.base import Backend, Instance
    from kidglove.network.broker.broker import Broker
    from kidglove.network.injection import Secret
    from kidglove.policy.model import Policy
    from kidglove.sandbox.local.accounts import Account
    from kidglove.sandbox.local.approvals import Approvals
    from kidglove.sandbox.local.origin import Origin
    from kidglove.storage.layers.snapshots import Snapshot

    T = TypeVar("T")


class Runtime:
    """A fork names its `parent`, whose scan of the host and whose secrets it takes over."""

    def __init__(
        self, backend: Backend, policy: Policy, origin: Origin, approver: Approver | None, parent: Runtime | None = None
    ) -> None:
        if policy.mcp and not backend.has_egress:
            raise PolicyError(f"the {backend.name} back end cannot enforce mcp: use one with a proxy, such as native")
        if not backend.is_verified:
            from kidglove.sandbox.local import self_test

            self_test.ensure(backend, policy, Runtime)
        self.backend = backend
        self.policy = policy
        self.origin = origin
        self.approver = approver
        self.limits = policy.limits.or_defaults()
        self.session = sessions.Session()
        self.audit = AuditLog(origin.folder)
        self.takeover = TakeoverLock()
        self.egress: Egress | None = None
        self.approvals: Approvals | None = None  # None where every command may run, and nobody is ever asked
        self._secrets: tuple[Secret, ...] = parent._secrets if parent else ()
        self.broker: Broker | None = None
        self._published: dict[int, int] = {}
        self.setup: SetupPhase = SetupPhase(is_over=bool(parent and parent.setup.is_over))
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._contexts: list[MountContext] = []
        self._states: list[State] = []
        self._is_reviewing = False
        self.changed_paths = 0  # in a pending change, once closed
        if policy.approval != NEVER or policy.commands.deny or policy.commands.ask or policy.sandbox == FULL_ACCESS:
            from kidglove.sandbox.local import approvals

            self.approvals = approvals.Approvals(self, approver)
            policy = self.approvals.with_saved_grants(policy, backend)
        try:
            self._assemble(policy, parent)
        except OSError as error:
            self.close()
            raise SandboxError(f"the sandbox did not start: {printable(str(error))}") from None
        except BaseException:
            self.close()
            raise

    def _assemble(self, policy: Policy, parent: Runtime | None) -> None:
        origin = self.origin
        self.backend.expect_launch()
        view = (
            parent._contexts[0].view.share() if parent else FilesystemView(self.backend, policy, origin, self.session)
        )
        self.context = context = MountContext(self.backend, policy, view)  # where the next command runs
        self._contexts.append(context)
        self.workspace = view.layout.workspace
        if policy.mcp:
            from kidglove.network.broker.broker import Broker

            self.broker = Broker(policy.mcp, self.audit.log, view.exposed)
            context.policy = policy.merge(self.broker.policy_layer())
        self.audit.conceal_variables(environment.chosen(context.policy.env).values())
        if origin.pending:
            self._is_reviewing = True
            origin.pending.begin(self.policy, self.covered_paths())
        self._start(context, origin.snapshot)
        self.audit.log.write("start", workspace=origin.folder, mode=self.policy.sandbox, backend=self.backend.name)

    def _start(self, context: MountContext, snapshot: Snapshot | None) -> None:
        self._states.append(State(self.origin, context.view.layout, snapshot))
        if self.backend.has_egress:
            hold = self.approvals.hold_connection if self.approvals and self.approvals.can_ask else None
            self.egress = Egress(context.policy, self.audit.log, context.view.exposed, hold, self._secrets)
            if self.origin.narrowing:
                self.egress.narrow(self.origin.narrowing)
            self._secrets = self.egress.secrets
            self.audit.conceal(secret.value for secret in self._secrets)
        context.start(self, None)
        if self.egress:
            self.egress.monitors_end.close()

    @property
    def state(self) -> State:
        return self._states[-1]

    def account(self, user: str | int | None) -> Account | None:
        """Who a command or a file call is to act as. None is the guest's own user."""
        if user is None and not (self.origin.image and self.origin.image.user):
            return None
        from kidglove.sandbox.local import accounts

        return accounts.chosen(self.context, self.origin, user)

    def covered_paths(self) -> list[str]:
        scan = self._contexts[0].view.scan
        return [*scan.masked, *scan.locks.locked] if scan else []

    def snapshot(self, name: str | None, *, memory: bool = False) -> Snapshot:
        if memory and self.backend.has_layers and "checkpoints" not in self.backend.enforces:
            raise PolicyError(f"the {self.backend.name} back end keeps only files: gvisor and microvm keep memory")
        try:
            return self.while_frozen(lambda instance: self.state.snapshot(instance, name, memory=memory))
        except OSError as error:
            raise SandboxError(f"the snapshot could not be taken: {printable(str(error))}") from None

    def while_frozen(self, read_state: Callable[[Instance], T]) -> T:
        with self._lock:
            self._require_own_state()
            frozen = []
            try:
                for context in self._contexts:
                    frozen.append(context.freeze())
                assert self._contexts[0].instance
                return read_state(self._contexts[0].instance)
            finally:
                for exchange in frozen:
                    with exchange:
                        exchange.hang_up()

    def fork(self, snapshot: Snapshot | None) -> Runtime:
        with self._lock:
            if self.context.ended:
                raise SandboxError(self.context.ended)
            view = self._contexts[0].view.share()
        try:
            return Runtime(self.backend, self.policy, self.origin._replace(snapshot=snapshot), self.approver, self)
        finally:
            view.release()

    def reset(self, snapshot: Snapshot | None) -> None:
        """The new guest starts while the old one is still going down."""
        with self._lock:
            self._require_own_state()
            why = "the sandbox was reset"
            old, first = self._contexts, self._contexts[0]
            for context in old:
                context.was_reset = True
                context.begin_to_stop(why)
            if self.egress:
                self.egress.close()
            if self.approvals:
                self.approvals.forget_grants()
            fresh = MountContext(self.backend, first.policy, first.view.share())
            self._contexts = [fresh]
            try:
                self._start(fresh, snapshot)
                for host_port, port in self._published.items():
                    assert self.egress
                    self.egress.publish(port, host_port)
            except BaseException as error:
                self.stop("it could not be reset")
                if isinstance(error, OSError):
                    raise SandboxError(f"the sandbox could not be reset: {printable(str(error))}") from None
                raise
            finally:
                self.context = fresh
                for context in old:
                    context.close(why)
            while len(self._states) > 2:  # The last reset's leftovers are waited for, so that none pile up.
                self._states.pop(0).discard()
            self._states[0].begin_to_discard()
            self.audit.log.write("reset", snapshot=snapshot.id if snapshot else None)

    def _require_own_state(self) -> None:
        self.takeover.check()
        if self.context.ended:
            raise SandboxError(self.context.ended)
        if not self.backend.has_layers:
            raise PolicyError(f"a snapshot {needs_layers(self.backend)}")
        for path in (path for context in self._contexts for path in context.view.written):
            fix = (
                "do without keep_home"
                if path == self.origin.kept_home
                else "use review mode: Sandbox(..., review=True)"
            )
            raise PolicyError(f"{printable(path)} is written directly, so no snapshot can hold or restore it: {fix}")

    def add_context(self, policy: Policy) -> MountContext:
        with self._lock:
            first = self._contexts[0]
            if first.ended:
                raise SandboxError(first.ended)
            backend = backend_for(policy)
            try:
                context = MountContext(backend, policy, FilesystemView(backend, policy, self.origin, self.session))
                self._contexts.append(context)
                try:
                    context.start(self, first.instance if backend.isolates else None)
                except BaseException:
                    self._contexts.pop().close("it did not start")
                    raise
            except OSError as error:
                raise SandboxError(f"the grant could not be made: {printable(str(error))}") from None
            return context

    def remove_context(self, context: MountContext) -> list[Denial]:
        with self._lock:
            if context not in self._contexts:
                return []
            try:
                context.control("kill_all", limit=None)
            except SandboxError:
                self.stop("processes that held a grant could not be ended")
            self._contexts.remove(context)
            late = context.close("its grant has ended")
            self.audit.denials(late)
            return late

    def publish(self, port: int, host_port: int) -> int:
        if self.egress is None or not self.backend.can_publish:
            raise PolicyError(
                "only a sandbox with a network of its own can publish a port: use a back end such as native"
            )
        if self.context.ended:
            raise SandboxError(self.context.ended)
        bound = self.egress.publish(port, host_port)
        self._published[bound] = port
        return bound

    def network_denials(self, since: float) -> list[Denial]:
        return [Denial("network", *refusal) for refusal in self.egress.refusals(since)] if self.egress else []

    @property
    def has_ended(self) -> bool:
        return self.context.ended is not None

    def stop(self, reason: str) -> None:
        """End every process. The rest waits for `close`."""
        self._stop(f"the sandbox was stopped: {printable(reason)}")

    def _stop(self, why: str) -> None:
        contexts = list(self._contexts)
        for context in contexts:
            context.ended = context.ended or why
        for context in contexts:
            context.stop(why)

    def close(self) -> list[Denial]:
        if os.getpid() != self._owner:
            return []
        with self._lock:
            why = "the sandbox is closed"
            self._stop(why)
            refused = self.network_denials(float("inf"))
            for part in (self.egress, self.broker):
                if part:
                    part.close()
            late, failures = [], []
            for context in reversed(self._contexts):
                try:
                    late += context.close(why)
                except SandboxError as failure:
                    failures.append(failure)
            while self._states:
                self._states.pop().discard()
            self.origin = self.origin._replace(snapshot=None)  # An unnamed one can now be cleared away.
            self.session.remove()
            if self._is_reviewing and self.origin.pending:
                self._is_reviewing = False
                self.changed_paths = self.origin.pending.end()
            self.audit.denials(late)
            if failures:
                raise failures[0]
            return late + refused

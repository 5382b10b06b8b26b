"""One sandbox's parts, put together and taken apart in order. The public classes are thin layers over this."""

from __future__ import annotations

import os
import threading

from kidglove.api.ledger import Ledger
from kidglove.api.results import Denial
from kidglove.api.wing import Wing
from kidglove.backends.registry import backend_for
from kidglove.egress.client import Egress
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import environment, sessions, shares
from kidglove.policy.layers import FULL_ACCESS, NEVER
from kidglove.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.api.gate import Gate
    from kidglove.approval.questions import Approver
    from kidglove.broker.broker import Broker
    from kidglove.policy.model import Policy


class Core:
    def __init__(
        self, workspace: str | os.PathLike[str] | None, policy: Policy, keep_home: bool, approver: Approver | None
    ) -> None:
        self.policy = policy
        self.limits = policy.limits.or_defaults()
        self.egress: Egress | None = None
        self.gate: Gate | None = None  # None where every command may run, and nobody is ever asked
        self._broker: Broker | None = None
        self._has_worked = False
        self._phase = threading.Lock()  # held for as long as a setup command runs
        self._owner = os.getpid()
        self._session = sessions.Session()
        self._lock = threading.RLock()
        backend = backend_for(policy)
        if policy.mcp and not backend.has_egress:
            raise PolicyError(f"the {backend.name} back end cannot enforce mcp: use the native back end")
        self.folder = None if workspace is None else shares.real_workspace(workspace)
        self._named = None if workspace is None else os.path.abspath(workspace)
        self._kept_home = sessions.kept_home(self.folder) if keep_home and self.folder and backend.isolates else None
        self.ledger = Ledger(self.folder)
        if policy.approval != NEVER or policy.commands.deny or policy.commands.ask or policy.sandbox == FULL_ACCESS:
            from kidglove.api import gate

            self.gate = gate.Gate(self, approver)
            policy = self.gate.with_saved_grants(policy, backend)
        self.wing = Wing(backend, policy)  # where the next command runs
        self._wings = [self.wing]
        try:
            self._start(self.wing)
        except OSError as error:
            self.close()
            raise SandboxError(f"the sandbox did not start: {printable(str(error))}") from None
        except BaseException:
            self.close()
            raise

    def _start(self, wing: Wing) -> None:
        wing.prepare(self.folder, self._named, self._kept_home, self._session)
        self.workspace = wing.spec.layout.workspace
        if wing.policy.mcp:
            from kidglove.broker.broker import Broker

            self._broker = Broker(wing.policy.mcp, self.ledger.log, wing.exposed)
            wing.policy = wing.policy.merge(self._broker.policy_layer())
        if wing.backend.has_egress:
            hold = self.gate.hold_connection if self.gate and self.gate.can_ask else None
            self.egress = Egress(wing.policy, self.ledger.log, wing.exposed, hold)
            self.ledger.conceal(secret.value for secret in self.egress.secrets)
        self.ledger.conceal_variables(environment.chosen(wing.policy.env).values())
        wing.start(self.egress, None, self.stop)
        if self.egress:
            self.egress.keepers_end.close()
        self.ledger.log.write("start", workspace=self.folder, mode=self.policy.sandbox, backend=wing.backend.name)

    def add_wing(self, policy: Policy) -> Wing:
        with self._lock:
            first = self._wings[0]
            if first.ended:
                raise SandboxError(first.ended)
            wing = Wing(backend_for(policy), policy)
            self._wings.append(wing)
            try:
                wing.prepare(self.folder, self._named, self._kept_home, self._session)
                is_inside = wing.backend.isolates
                wing.start(self.egress if is_inside else None, first.instance if is_inside else None, self.stop)
            except BaseException as error:
                self._wings.pop().close("it did not start")
                if isinstance(error, OSError):
                    raise SandboxError(f"the grant could not be made: {printable(str(error))}") from None
                raise
            return wing

    def remove_wing(self, wing: Wing) -> list[Denial]:
        with self._lock:
            if wing not in self._wings:
                return []
            try:
                wing.control("kill_all", limit=None)
            except SandboxError:
                self.stop("processes that held a grant could not be ended")
            self._wings.remove(wing)
            late = wing.close("its grant has ended")
            self.ledger.denials(late)
            return late

    def begin_setup(self) -> None:
        """Must be followed by `end_setup`. Commands that are not part of the setup wait until then."""
        self._phase.acquire()
        try:
            if self._has_worked:
                raise SandboxError("the setup phase ended with the first other command: run setup before those")
            if self.egress:
                self.egress.set_setup(True)
        except BaseException:
            self._phase.release()
            raise

    def end_setup(self) -> None:
        try:
            if self.egress:
                self.egress.set_setup(False)
        except SandboxError:
            pass  # The proxy has gone, and its connections with it.
        finally:
            self._phase.release()

    def leave_setup_behind(self) -> None:
        if not self._has_worked:
            with self._phase:
                self._has_worked = True

    def publish(self, port: int, host_port: int) -> int:
        if self.egress is None:
            raise PolicyError("only a sandbox with a network of its own can publish a port: use the native back end")
        if self.wing.ended:
            raise SandboxError(self.wing.ended)
        return self.egress.publish(port, host_port)

    def network_denials(self, since: float) -> list[Denial]:
        return [Denial("network", *refusal) for refusal in self.egress.refusals(since)] if self.egress else []

    @property
    def has_ended(self) -> bool:
        return self.wing.ended is not None

    def stop(self, reason: str) -> None:
        """End every process. The rest waits for `close`."""
        self._stop(f"the sandbox was stopped: {printable(reason)}")

    def _stop(self, why: str) -> None:
        wings = list(self._wings)
        for wing in wings:
            wing.ended = wing.ended or why
        for wing in wings:
            wing.stop(why)

    def close(self) -> list[Denial]:
        if os.getpid() != self._owner:
            return []
        with self._lock:
            why = "the sandbox is closed"
            self._stop(why)
            refused = self.network_denials(float("inf"))
            for part in (self.egress, self._broker):
                if part:
                    part.close()
            late, failures = [], []
            for wing in reversed(self._wings):
                try:
                    late += wing.close(why)
                except SandboxError as failure:
                    failures.append(failure)
            self._session.remove()
            self.ledger.denials(late)
            if failures:
                raise failures[0]
            return late + refused

"""One sandbox's parts, put together and taken apart in order. The public classes are thin layers over this."""

from __future__ import annotations

import os
import threading

from kidglove.api import denials, requests
from kidglove.api.exchange import Exchange, Lost
from kidglove.api.ledger import Ledger
from kidglove.api.results import Denial
from kidglove.backends.base import Spec
from kidglove.backends.registry import backend_for
from kidglove.egress.client import Egress
from kidglove.errors import PolicyError, SandboxError
from kidglove.guest import protocol
from kidglove.host import environment, gituser, sessions, shares
from kidglove.text import printable
from kidglove.workspace import recovery
from kidglove.workspace.disk import DiskWatchdog
from kidglove.workspace.exposure import expose
from kidglove.workspace.guard import Guard
from kidglove.workspace.survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.backends.base import Backend, Instance
    from kidglove.policy.model import Policy
    from kidglove.workspace.findings import Quarantined

_CONTROL_PATIENCE = 60.0
_TRUST_BUNDLE = "certificates.pem"


class Core:
    def __init__(self, workspace: str | os.PathLike[str] | None, policy: Policy, keep_home: bool) -> None:
        self.policy = policy
        self.limits = policy.limits.or_defaults()
        self.disk: DiskWatchdog | None = None
        self.egress: Egress | None = None
        self._has_worked = False
        self._phase = threading.Lock()  # held for as long as a setup command runs
        self._owner = os.getpid()
        self._session = sessions.Session()
        self._instance: Instance | None = None
        self._guard: Guard | None = None
        self._survey: Survey | None = None
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._unreported: list[Quarantined] = []
        backend = backend_for(policy)
        folder = None if workspace is None else shares.real_workspace(workspace)
        self.ledger = Ledger(folder)
        try:
            self._start(backend, folder, keep_home)
        except OSError as error:
            self.close()
            raise SandboxError(f"the sandbox did not start: {printable(str(error))}") from None
        except BaseException:
            self.close()
            raise

    def _start(self, backend: Backend, workspace: str | None, keep_home: bool) -> None:
        if backend.isolates:
            spec = self._isolated_spec(backend, workspace, keep_home)
            if backend.has_egress:
                spec = self._with_egress(spec)
            variables = self._variables(spec)
        else:
            own = (shares.Share(workspace, workspace, writable=True),) if workspace else ()
            spec = Spec(self.policy, backend.lay_out(workspace, own, None, self._session), own)
            variables = environment.inherited(self.policy.env)
        self.ledger.conceal_variables(environment.chosen(self.policy.env).values())
        self.workspace = spec.layout.workspace
        self.environment = requests.environment(variables)
        self.explainer = denials.Explainer(spec, self._survey, has_own_root=backend.can_cover)

        written = [share.source for share in spec.shares if share.writable]
        written += self._session.scratch_folders + [spec.kept_home or ""] * bool(spec.kept_home)
        asked = self.policy.limits.disk
        if written and self.limits.disk and (asked or backend.isolates):
            self.disk = DiskWatchdog(written, self.limits.disk, exact=bool(asked))
            if asked:
                spec = spec._replace(largest_file=asked + self.disk.largest_file)

        self._instance = backend.launch(spec, self.egress.keepers_end.fileno() if self.egress else None)
        if self.egress:
            self.egress.keepers_end.close()
        self.ledger.log.write("start", workspace=workspace, mode=self.policy.sandbox, backend=backend.name)
        if self._guard:
            self._guard.start(self._instance, self.stop)
        if self.disk:
            self.disk.start(self._stop_filling_the_disk)

    def _isolated_spec(self, backend: Backend, workspace: str | None, keep_home: bool) -> Spec:
        exposure = expose(workspace, self.policy, can_cover=backend.can_cover)
        kept_home = sessions.kept_home(workspace) if keep_home and workspace else None
        layout = backend.lay_out(workspace, exposure.shares, kept_home, self._session)
        if exposure.grants.shares or self._session.scratch_folders:
            self._unreported += recovery.sweep([share.source for share in exposure.grants.shares])[1]
        self._survey = Survey(exposure.rules, exposure.shares, exposure.scanned, exposure.fixed)
        if backend.can_cover and (exposure.scanned or exposure.fixed):
            self._guard = Guard(self._survey, self._session)
        else:
            self._survey.take(sandbox_active=False)
        return Spec(
            policy=self.policy,
            layout=layout,
            shares=exposure.shares,
            links=exposure.grants.links,
            covers=self._survey.covers,
            sockets=exposure.grants.sockets,
            kept_home=kept_home,
            settings=gituser.sandbox_files(dict(exposure.git_settings), layout.settings),
        )

    def _with_egress(self, spec: Spec) -> Spec:
        # Even a read-only workspace was writable in an earlier run.
        exposed = [share.source for share in spec.shares if share.writable or share.path == spec.layout.workspace]
        self.egress = Egress(self.policy, self.ledger.log, exposed)
        self.ledger.conceal(secret.value for secret in self.egress.secrets)
        bundle = ((_TRUST_BUNDLE, self.egress.trust_bundle),) if self.egress.trust_bundle else ()
        return spec._replace(wiring=self.egress.wiring, settings=spec.settings + bundle)

    def _variables(self, spec: Spec) -> dict[str, str]:
        layout = spec.layout
        variables = environment.allowlisted(self.policy.env, home=layout.home, temp=layout.temp)
        if "gitconfig" in dict(spec.settings):
            variables.setdefault("GIT_CONFIG_SYSTEM", f"{layout.settings}/gitconfig")
        if self.egress:
            variables |= self.egress.variables(f"{layout.settings}/{_TRUST_BUNDLE}") | dict(self.policy.env.set)
            for secret in self.egress.secrets:  # in case the policy passes it under another name
                value, placeholder = secret.value.decode(), secret.placeholder.decode()
                variables = {name: text.replace(value, placeholder) for name, text in variables.items()}
        return variables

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
        if self._ended:
            raise SandboxError(self._ended)
        return self.egress.publish(port, host_port)

    def network_denials(self, since: float) -> list[Denial]:
        return [Denial("network", *refusal) for refusal in self.egress.refusals(since)] if self.egress else []

    def open(self, **request: Any) -> Exchange:
        if os.getpid() != self._owner:
            raise SandboxError("a sandbox belongs to the process that made it: make another after forking")
        message = protocol.request(**request)
        if len(message) > protocol.MAX_REQUEST:
            raise ValueError("the command and its environment exceed 16 MiB: pass the data as a file or on stdin")
        if self._ended or self._instance is None:
            raise SandboxError(self._ended)
        try:
            exchange = Exchange(self._instance.connect())
        except OSError as error:
            raise SandboxError(f"cannot reach the sandbox: {error.strerror}") from None
        try:
            exchange.send(message)
        except OSError:
            pass  # `receive` will find the stream closed.
        return exchange

    def control(self, op: str, **fields: Any) -> None:
        with self.open(op=op, **fields) as exchange:
            try:
                exchange.receive(_CONTROL_PATIENCE)
            except Lost as error:
                raise self.explain(error) from None

    @property
    def has_ended(self) -> bool:
        return self._ended is not None

    def explain(self, error: Lost) -> SandboxError:
        return SandboxError(self._ended or str(error))

    def before_command(self) -> None:
        if self._guard:
            self._guard.before_command()

    def after_command(self, *, others_alive: bool) -> list[Denial]:
        moved = self._guard.after_command(others_alive=others_alive) if self._guard else []
        earlier, self._unreported = self._unreported, []
        return [denials.for_quarantined(each) for each in earlier + moved]

    def after_transfer(self) -> list[Denial]:
        """What was set aside is also kept for the next result."""
        moved = self._guard.after_command(others_alive=None) if self._guard else []
        self._unreported += moved
        return [denials.for_quarantined(each) for each in moved]

    def stop(self, reason: str) -> None:
        """End every process. The rest waits for `close`."""
        self._ended = self._ended or f"the sandbox was stopped: {printable(reason)}"
        if self._instance:
            self._instance.close()

    def close(self) -> list[Denial]:
        if os.getpid() != self._owner:
            return []
        with self._lock:
            self._ended = self._ended or "the sandbox is closed"
            if self.disk:
                self.disk.close()
            if self._instance:
                self._instance.close()
            refused = self.network_denials(float("inf"))
            if self.egress:
                self.egress.close()
            moved, self._unreported = self._unreported, []
            try:
                if self._guard:
                    moved += self._guard.close()
                elif self._survey:
                    self._survey.close()
            except (OSError, SandboxError) as error:
                self._session.release()  # The next start, or `gc`, tries again.
                raise SandboxError(f"the workspace could not be swept: {printable(str(error))}") from None
            self._session.remove()
            late = [denials.for_quarantined(each) for each in moved]
            self.ledger.denials(late)
            return late + refused

    def _stop_filling_the_disk(self) -> None:
        try:
            self.control("kill_all", limit="disk")
        except SandboxError:
            pass  # It has ended already.

"""One sandbox's parts, put together and taken apart in order. The public classes are thin layers over this."""

from __future__ import annotations

import os
import threading

from kidglove.api import denials, requests
from kidglove.api.exchange import Exchange, Lost
from kidglove.backends.base import Spec
from kidglove.backends.registry import backend_for
from kidglove.errors import SandboxError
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

    from kidglove.api.results import Denial
    from kidglove.backends.base import Backend, Instance
    from kidglove.policy.model import Policy
    from kidglove.workspace.findings import Quarantined

_CONTROL_PATIENCE = 60.0


class Core:
    def __init__(self, workspace: str | os.PathLike[str] | None, policy: Policy, keep_home: bool) -> None:
        self.policy = policy
        self.limits = policy.limits.or_defaults()
        self.disk: DiskWatchdog | None = None
        self._owner = os.getpid()
        self._session = sessions.Session()
        self._instance: Instance | None = None
        self._guard: Guard | None = None
        self._survey: Survey | None = None
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._unreported: list[Quarantined] = []
        backend = backend_for(policy)
        try:
            self._start(backend, None if workspace is None else shares.real_workspace(workspace), keep_home)
        except OSError as error:
            self.close()
            raise SandboxError(f"the sandbox did not start: {printable(str(error))}") from None
        except BaseException:
            self.close()
            raise

    def _start(self, backend: Backend, workspace: str | None, keep_home: bool) -> None:
        if backend.isolates:
            spec = self._isolated_spec(backend, workspace, keep_home)
            variables = environment.allowlisted(self.policy.env, home=spec.layout.home, temp=spec.layout.temp)
            if spec.settings:
                variables.setdefault("GIT_CONFIG_SYSTEM", f"{spec.layout.settings}/gitconfig")
        else:
            own = (shares.Share(workspace, workspace, writable=True),) if workspace else ()
            spec = Spec(self.policy, backend.lay_out(workspace, own, None, self._session), own)
            variables = environment.inherited(self.policy.env)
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

        self._instance = backend.launch(spec)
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
            return [denials.for_quarantined(each) for each in moved]

    def _stop_filling_the_disk(self) -> None:
        try:
            self.control("kill_all", limit="disk")
        except SandboxError:
            pass  # It has ended already.

"""One guest, with the files that it sees and all that keeps them covered.

A sandbox starts with one wing. Mounts and Landlock cannot be loosened, so a grant of paths gets a further wing,
which shares the first one's processes, network, temporary folders and cgroups.
"""

from __future__ import annotations

import os

from kidglove.api import denials, requests
from kidglove.api.exchange import Exchange, Lost
from kidglove.backends.base import Spec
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
    from collections.abc import Callable
    from typing import Any

    from kidglove.api.results import Denial
    from kidglove.backends.base import Backend, Instance
    from kidglove.egress.client import Egress
    from kidglove.policy.model import Policy
    from kidglove.workspace.findings import Quarantined

_CONTROL_PATIENCE = 60.0
_TRUST_BUNDLE = "certificates.pem"


class Wing:
    """`prepare` it, `start` it, and `close` it whether or not those succeeded."""

    def __init__(self, backend: Backend, policy: Policy) -> None:
        self.backend = backend
        self.policy = policy
        self.instance: Instance | None = None
        self.disk: DiskWatchdog | None = None
        self.ended: str | None = None
        self._owner = os.getpid()
        self._journal_session = sessions.Session()
        self._guard: Guard | None = None
        self._survey: Survey | None = None
        self._unreported: list[Quarantined] = []

    def prepare(
        self, workspace: str | None, named: str | None, kept_home: str | None, session: sessions.Session
    ) -> None:
        """`named` is the workspace as it was given, before its links were followed."""
        backend = self.backend
        self._session = session
        if not backend.isolates:
            own = (shares.Share(workspace, workspace, writable=True),) if workspace else ()
            self.spec = Spec(self.policy, backend.lay_out(workspace, own, None, session), own)
            return
        exposure = expose(workspace, self.policy, can_cover=backend.can_cover, named=named)
        layout = backend.lay_out(workspace, exposure.shares, kept_home, session)
        if exposure.grants.shares or session.scratch_folders:
            self._unreported += recovery.sweep([share.source for share in exposure.grants.shares])[1]
        self._survey = Survey(exposure.rules, exposure.shares, exposure.scanned, exposure.fixed)
        if backend.can_cover and (exposure.scanned or exposure.fixed):
            self._guard = Guard(self._survey, self._journal_session)
        else:
            self._survey.take(sandbox_active=False)
        self.spec = Spec(
            policy=self.policy,
            layout=layout,
            shares=exposure.shares,
            links=exposure.grants.links,
            covers=self._survey.covers,
            sockets=exposure.grants.sockets,
            kept_home=kept_home,
            settings=gituser.sandbox_files(dict(exposure.git_settings), layout.settings),
        )

    @property
    def exposed(self) -> list[str]:
        """The host's folders that sandboxes write to. Even a read-only workspace was writable in an earlier run."""
        return [each.source for each in self.spec.shares if each.writable or each.path == self.spec.layout.workspace]

    def start(self, egress: Egress | None, beside: Instance | None, on_failure: Callable[[str], None]) -> None:
        spec = self.spec._replace(policy=self.policy, beside=beside)
        if egress:
            bundle = ((_TRUST_BUNDLE, egress.trust_bundle),) if egress.trust_bundle else ()
            spec = spec._replace(wiring=egress.wiring, settings=spec.settings + bundle)
        isolates = self.backend.isolates
        variables = _variables(spec, egress) if isolates else environment.inherited(self.policy.env)
        self.environment = requests.environment(variables)
        self.explainer = denials.Explainer(spec, self._survey, has_own_root=self.backend.can_cover)

        written = [share.source for share in spec.shares if share.writable]
        written += self._session.scratch_folders + [spec.kept_home or ""] * bool(spec.kept_home)
        asked, limit = self.policy.limits.disk, self.policy.limits.or_defaults().disk
        if written and limit and (asked or isolates):
            self.disk = DiskWatchdog(written, limit, exact=bool(asked))
            if asked:
                spec = spec._replace(largest_file=asked + self.disk.largest_file)

        self.instance = self.backend.launch(spec, egress.keepers_end.fileno() if egress and not beside else None)
        if self._guard:
            self._guard.start(self.instance, on_failure)
        if self.disk:
            self.disk.start(self._stop_filling_the_disk)

    def open(self, **request: Any) -> Exchange:
        if os.getpid() != self._owner:
            raise SandboxError("a sandbox belongs to the process that made it: make another after forking")
        message = protocol.request(**request)
        if len(message) > protocol.MAX_REQUEST:
            raise ValueError("the command and its environment exceed 16 MiB: pass the data as a file or on stdin")
        if self.ended or self.instance is None:
            raise SandboxError(self.ended)
        try:
            exchange = Exchange(self.instance.connect())
        except OSError as error:
            raise SandboxError(f"cannot reach the sandbox: {error.strerror}") from None
        try:
            exchange.send(message)
        except OSError:
            pass  # `receive` will find the stream closed.
        return exchange

    def control(self, op: str, **fields: Any) -> bool:
        """False if the guest answers that it failed."""
        with self.open(op=op, **fields) as exchange:
            try:
                return exchange.receive(_CONTROL_PATIENCE)[0][0] == protocol.DONE
            except Lost as error:
                raise self.explain(error) from None

    def explain(self, error: Lost) -> SandboxError:
        return SandboxError(self.ended or str(error))

    def before_command(self) -> None:
        if self._guard:
            self._guard.before_command()

    def after_command(self, *, others_alive: bool) -> list[Denial]:
        moved = self._guard.after_command(others_alive=others_alive) if self._guard else []
        earlier, self._unreported = self._unreported, []
        return [denials.for_quarantined(each) for each in earlier + moved]

    def after_unreported_work(self, *, others_alive: bool | None = None) -> list[Denial]:
        """What was set aside is also kept for the next result."""
        moved = self._guard.after_command(others_alive=others_alive) if self._guard else []
        self._unreported += moved
        return [denials.for_quarantined(each) for each in moved]

    def stop(self, why: str) -> None:
        """End its processes. The rest waits for `close`."""
        self.ended = self.ended or why
        if self.disk:
            self.disk.close()
        if self.instance:
            self.instance.close()

    def close(self, why: str) -> list[Denial]:
        self.stop(why)
        moved, self._unreported = self._unreported, []
        try:
            if self._guard:
                moved += self._guard.close()
            elif self._survey:
                self._survey.close()
        except (OSError, SandboxError) as error:
            self._journal_session.release()  # The next start, or `gc`, tries again.
            raise SandboxError(f"the workspace could not be swept: {printable(str(error))}") from None
        self._journal_session.remove()
        return [denials.for_quarantined(each) for each in moved]

    def _stop_filling_the_disk(self) -> None:
        try:
            self.control("kill_all", limit="disk")
        except SandboxError:
            pass  # It has ended already.


def _variables(spec: Spec, egress: Egress | None) -> dict[str, str]:
    layout, env = spec.layout, spec.policy.env
    variables = environment.allowlisted(env, home=layout.home, temp=layout.temp)
    if "gitconfig" in dict(spec.settings):
        variables.setdefault("GIT_CONFIG_SYSTEM", f"{layout.settings}/gitconfig")
    if egress:
        variables |= egress.variables(f"{layout.settings}/{_TRUST_BUNDLE}") | dict(env.set)
        for secret in egress.secrets:  # in case the policy passes it under another name
            value, placeholder = secret.value.decode(), secret.placeholder.decode()
            variables = {name: text.replace(value, placeholder) for name, text in variables.items()}
    return variables

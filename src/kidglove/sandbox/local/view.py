"""What a policy lets a sandbox see of the host, and the guard that keeps it covered."""

from __future__ import annotations

import threading

from kidglove.backends.base import Spec
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import devices, gituser, sessions, shares
from kidglove.text import printable
from kidglove.workspace import recovery
from kidglove.workspace.guard import Guard
from kidglove.workspace.scan import Scan
from kidglove.workspace.view import view_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Backend
    from kidglove.policy.model import Policy
    from kidglove.sandbox.local.origin import Origin
    from kidglove.workspace.findings import Quarantined


class FilesystemView:
    """Taking it costs a scan of the workspace. Where nothing of the host is written, resets and forks share one."""

    def __init__(self, backend: Backend, policy: Policy, origin: Origin, session: sessions.Session) -> None:
        self.guard: Guard | None = None
        self.scan: Scan | None = None
        self.left_over: list[Quarantined] = []  # by owners that were killed
        self._journal_session = sessions.Session()
        self._users = 1
        self._lock = threading.Lock()
        workspace = origin.folder
        if backend.isolates:
            try:
                self._spec = self._isolated(backend, policy, origin, session)
            except BaseException:
                self.release()
                raise
        else:
            own = (shares.Share(workspace, workspace, writable=True),) if workspace else ()
            self._spec = Spec(policy, backend.lay_out(workspace, own, None, session), own)
        spec = self._spec
        self.layout = spec.layout
        self.written = [
            each.source for each in spec.shares if each.writable and not (origin.review and each.source == workspace)
        ]
        self.written += [spec.kept_home] if spec.kept_home else []
        # Even a read-only workspace was writable in an earlier run.
        self.exposed = [each.source for each in spec.shares if each.writable or each.source == workspace]

    @property
    def spec(self) -> Spec:
        return self._spec._replace(protective_mounts=self.scan.protective_mounts) if self.scan else self._spec

    def _isolated(self, backend: Backend, policy: Policy, origin: Origin, session: sessions.Session) -> Spec:
        workspace = origin.folder
        visible = view_of(
            workspace, policy, can_protect=backend.can_protect, named=origin.named, with_tools=not origin.image
        )
        for share in visible.shares if origin.review else ():
            if share.writable and share.source != workspace:
                raise PolicyError(
                    f"review mode leaves the host's files untouched, so it cannot write {printable(share.source)}:"
                    " remove that grant, or do without review"
                )
        layout = backend.lay_out(workspace, visible.shares, origin.kept_home, session)
        if visible.grants.shares or session.scratch_folders:
            self.left_over = recovery.sweep([share.source for share in visible.grants.shares])[1]
        self.scan = Scan(visible.rules, visible.shares, visible.scanned, visible.fixed)
        if backend.can_protect and (visible.scanned or visible.fixed):
            is_written = not origin.review and any(share.writable for share in visible.shares)
            self.guard = Guard(self.scan, self._journal_session, is_written=is_written)
        else:
            self.scan.take(sandbox_active=False)
        if origin.image:
            layout = layout._replace(home="/root")
            if origin.image.workdir and not workspace and policy.sandbox != "read-only":
                layout = layout._replace(workspace=origin.image.workdir, workspace_is_in_image=True)
        return Spec(
            policy=policy,
            layout=layout,
            shares=visible.shares,
            links=visible.grants.links,
            sockets=visible.grants.sockets,
            devices=devices.find(policy.devices),
            kept_home=origin.kept_home,
            settings=gituser.sandbox_files(dict(visible.git_settings), layout.settings),
        )

    def share(self) -> FilesystemView:
        with self._lock:
            self._users += 1
        return self

    def release(self) -> list[Quarantined]:
        """Call once the caller's sandbox has no process left. The last user sweeps up."""
        with self._lock:
            self._users -= 1
            if self._users:
                return []
        moved = []
        try:
            if self.guard:
                moved = self.guard.close()
                if self.guard.lost_track:
                    self._journal_session.release()
                    moved += recovery.sweep(self.written)[1]
            elif self.scan:
                self.scan.close()
        except (OSError, SandboxError) as error:
            self._journal_session.release()  # The next start, or `gc`, tries again.
            raise SandboxError(f"the workspace could not be swept: {printable(str(error))}") from None
        self._journal_session.remove()
        return moved

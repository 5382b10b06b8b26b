"""What a policy lets a sandbox see of the host, the guard that keeps that so, and the Spec that says it all."""

from __future__ import annotations

import threading

from kidglove.backends.base import Spec
from kidglove.core.plan import Wiring
from kidglove.errors import PolicyError, SandboxError
from kidglove.host import sessions, shares
from kidglove.host.shares import Share
from kidglove.text import printable
from kidglove.workspace import recovery
from kidglove.workspace.filesystem_view import view_of
from kidglove.workspace.guard import Guard
from kidglove.workspace.scan import Scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Backend, Instance
    from kidglove.core.plan import Overlay
    from kidglove.policy.model import Policy
    from kidglove.sandbox.local.origin import Origin
    from kidglove.workspace.file_rules import Quarantined

TRUST_BUNDLE = "certificates.pem"


class GuardedView:
    """Taking it costs a scan of the workspace. Where nothing of the host is written, resets and forks share one."""

    def __init__(self, backend: Backend, policy: Policy, origin: Origin, session: sessions.Session) -> None:
        self.guard: Guard | None = None
        self.scan: Scan | None = None
        self.left_over: list[Quarantined] = []  # by clients that were killed
        self.links: tuple[tuple[str, str], ...] = ()
        self.sockets: tuple[str, ...] = ()
        self.devices: tuple[tuple[str, str], ...] = ()
        self.settings: tuple[tuple[str, bytes], ...] = ()
        self._journal_session = sessions.Session()
        self._users = 1
        self._lock = threading.Lock()
        workspace = origin.folder
        self.kept_home = origin.kept_home if backend.isolates else None
        if backend.isolates:
            try:
                self._confine(backend, policy, origin, session)
            except BaseException:
                self.release()
                raise
        else:
            self.shares: tuple[Share, ...] = (Share(workspace, workspace, writable=True),) if workspace else ()
            self.layout = backend.lay_out(workspace, self.shares, None, session)
        self.written = [
            each.source for each in self.shares if each.writable and not (origin.review and each.source == workspace)
        ]
        self.written += [self.kept_home] if self.kept_home else []
        # Even a read-only workspace was writable in an earlier run.
        self.exposed = [each.source for each in self.shares if each.writable or each.source == workspace]

    def _confine(self, backend: Backend, policy: Policy, origin: Origin, session: sessions.Session) -> None:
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
        self.layout, self.shares = layout, visible.shares
        self.links, self.sockets = visible.links, visible.grants.sockets
        self.devices = shares.find_devices(policy.devices)
        self.settings = visible.git_settings.files(
            layout.settings, visible.may_copy_in, self.scan.read_only_lfs_repositories(), f"{layout.temp}/git-lfs"
        )

    def share(self) -> GuardedView:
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
            why = printable(str(error))
            raise SandboxError(f"a shared folder could not be searched for planted files: {why}") from None
        self._journal_session.remove()
        return moved


def build_spec(
    policy: Policy,
    view: GuardedView,
    *,
    overlays: tuple[Overlay, ...],
    wiring: Wiring | None,
    trust_bundle: bytes,
    largest_file: int | None,
    subordinate_ids: int | None,
    memory_folders: tuple[str | None, str | None],
    beside: Instance | None,
) -> Spec:
    """The only place where a Spec is made, and none is changed afterwards. Pure."""
    return Spec(
        policy=policy,
        layout=view.layout,
        shares=view.shares,
        links=view.links,
        protective_mounts=view.scan.protective_mounts if view.scan else (),
        sockets=view.sockets,
        devices=view.devices,
        kept_home=view.kept_home,
        settings=view.settings + (((TRUST_BUNDLE, trust_bundle),) if trust_bundle else ()),
        largest_file=largest_file,
        wiring=wiring or Wiring(),
        overlays=overlays,
        subordinate_ids=subordinate_ids,
        exchange=memory_folders[0],
        memory=memory_folders[1],
        beside=beside,
    )

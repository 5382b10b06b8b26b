"""One guest, with the files that it sees and all that keeps them covered.

A sandbox starts with one context. Mounts and Landlock cannot be loosened, so a grant of paths gets a further context,
which shares the first one's processes, network, temporary folders and cgroups.
"""

from __future__ import annotations

import os

from kidglove.backends.base import Spec
from kidglove.core import protocol
from kidglove.errors import SandboxError
from kidglove.host import environment
from kidglove.sandbox import validation
from kidglove.sandbox.local import denials
from kidglove.sandbox.local.exchange import Exchange, Lost
from kidglove.workspace.disk import DiskWatchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kidglove.backends.base import Backend, Instance
    from kidglove.network.egress import Egress
    from kidglove.policy.model import Policy
    from kidglove.sandbox.local.runtime import Runtime
    from kidglove.sandbox.local.view import FilesystemView
    from kidglove.sandbox.results import Denial
    from kidglove.storage.images.model import Image

_CONTROL_PATIENCE = 60.0
_TRUST_BUNDLE = "certificates.pem"


class MountContext:
    """It takes over one use of `sight`. `start` it, and `close` it whether or not that succeeded."""

    def __init__(self, backend: Backend, policy: Policy, view: FilesystemView) -> None:
        self.backend = backend
        self.policy = policy
        self.view = view
        self.instance: Instance | None = None
        self.disk: DiskWatchdog | None = None
        self.ended: str | None = None
        self.was_reset = False
        self._owner = os.getpid()
        self._guard = view.guard
        self._is_closed = False
        self._unreported, view.left_over = view.left_over, []

    def start(self, runtime: Runtime, beside: Instance | None) -> None:
        self._takeover = runtime.takeover
        isolates = self.backend.isolates
        egress, image = runtime.egress if isolates else None, runtime.origin.image
        spec = self.view.spec._replace(policy=self.policy, beside=beside, overlays=runtime.state.overlays)
        if image or self.backend.wants_ids:
            from kidglove.storage.layers.ids import subordinate_namespace

            spec = spec._replace(subordinate_ids=subordinate_namespace())
        if "checkpoints" in self.backend.enforces and not beside:
            spec = runtime.state.with_memory(spec, self.backend.memory_kind())
        if egress:
            bundle = ((_TRUST_BUNDLE, egress.trust_bundle),) if egress.trust_bundle else ()
            spec = spec._replace(wiring=egress.wiring, settings=spec.settings + bundle)
        variables = _variables(spec, image, egress) if isolates else environment.inherited(self.policy.env)
        self.spec = spec
        self.explainer = denials.Explainer(
            spec, self.view.scan, has_own_root=self.backend.can_protect, in_image=bool(image)
        )

        written = [
            *self.view.written,
            *runtime.session.scratch_folders,
            *(f"{each.folder}/upper" for each in spec.overlays),
        ]
        asked = self.policy.limits.disk
        if written and runtime.limits.disk and (asked or isolates):
            self.disk = DiskWatchdog(written, runtime.limits.disk, exact=bool(asked))
            if asked:
                spec = spec._replace(largest_file=asked + self.disk.largest_file)

        self.instance = self.backend.launch(spec, egress.monitors_end.fileno() if egress and not beside else None)
        self.environment = validation.environment(self.instance.adjust_variables(variables))
        if self._guard:
            self._guard.attach(self.instance, spec.protective_mounts, runtime.stop)
        if self.disk:
            self.disk.start(self._stop_filling_the_disk)

    def open(self, **request: Any) -> Exchange:
        if os.getpid() != self._owner:
            raise SandboxError("a sandbox belongs to the process that made it: make another after forking")
        message = protocol.request(**request, **self._takeover.admit(request["op"]))
        if len(message) > protocol.MAX_REQUEST:
            raise ValueError("the command and its environment exceed 16 MiB: pass the data as a file or on stdin")
        if self.ended or self.instance is None:
            raise SandboxError(self.ended)
        try:
            if request["op"] == "run":
                self.instance.prepare(request["argv"])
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
        why = None if self.ended or not self.instance else self.instance.exit_reason()
        return SandboxError(self.ended or (f"{error} ({why})" if why else str(error)))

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

    def freeze(self) -> Exchange:
        """Its processes go on when the exchange is closed."""
        exchange = self.open(op="freeze")
        try:
            exchange.receive(_CONTROL_PATIENCE)
        except Lost as error:
            with exchange:
                raise self.explain(error) from None
        return exchange

    def begin_to_stop(self, why: str) -> None:
        self.ended = self.ended or why
        if self.disk:
            self.disk.close()
        if self.instance:
            if self._guard:
                self._guard.detach(self.instance)
            self.instance.hang_up()

    def stop(self, why: str) -> None:
        """End its processes. The rest waits for `close`."""
        self.begin_to_stop(why)
        if self.instance:
            self.instance.close()

    def close(self, why: str) -> list[Denial]:
        self.stop(why)
        moved, self._unreported = self._unreported, []
        if not self._is_closed:
            self._is_closed = True
            moved += self.view.release()
        return [denials.for_quarantined(each) for each in moved]

    def _stop_filling_the_disk(self) -> None:
        try:
            self.control("kill_all", limit="disk")
        except SandboxError:
            pass  # It has ended already.


def _variables(spec: Spec, image: Image | None, egress: Egress | None) -> dict[str, str]:
    layout, env = spec.layout, spec.policy.env
    variables = (
        environment.for_image(env, image.env)
        if image
        else environment.allowlisted(env, home=layout.home, temp=layout.temp)
    )
    if "gitconfig" in dict(spec.settings):
        variables.setdefault("GIT_CONFIG_SYSTEM", f"{layout.settings}/gitconfig")
    if egress:
        variables |= egress.variables(f"{layout.settings}/{_TRUST_BUNDLE}") | dict(env.set)
        for secret in egress.secrets:  # in case the policy passes it under another name
            value, placeholder = secret.value.decode(), secret.placeholder.decode()
            variables = {name: text.replace(value, placeholder) for name, text in variables.items()}
    return variables

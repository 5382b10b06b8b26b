"""From a policy to the back end that it names, or to the cheapest one that meets its minimum."""

from __future__ import annotations

import sys

from kidglove.errors import KidgloveError, PolicyError, SandboxError
from kidglove.policy.layers import FULL_ACCESS, ISOLATIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Backend
    from kidglove.policy.model import Policy

# name: (module, class). Each is imported only when it is used.
BACKENDS = {
    "process": ("process", "Process"),
    "landlock": ("landlock", "Landlock"),
    "seatbelt": ("seatbelt.backend", "Seatbelt"),
    "native": ("native", "Native"),
    "container": ("container.backend", "Container"),
    "gvisor": ("gvisor.backend", "Gvisor"),
    "microvm": ("microvm.backend", "MicroVM"),
    "wasm": ("wasm.backend", "Wasm"),
}
ENGINES = ("container:docker", "container:podman")
# With the flavours that `doctor` and the docs show.
LISTED = (
    *("process", "landlock", "seatbelt", "native"),
    *("container", *ENGINES, "gvisor", "microvm", "microvm:firecracker", "wasm"),
)
# What a minimum chooses from, cheapest first. `wasm` cannot run ordinary commands, and `landlock` is weaker.
_CANDIDATES = ("native", "seatbelt", "container", "gvisor", "microvm")
_FLAVOURED = ("container", "microvm")
_KERNELS = ("shared", "own")  # what each of ISOLATIONS needs at least


def named(name: str) -> Backend:
    rung, _, flavour = name.partition(":")
    module, class_name = ("container.in_engine", "InEngine") if name in ENGINES else BACKENDS[rung]
    kind = getattr(__import__(f"kidglove.backends.{module}", fromlist=[class_name]), class_name)
    backend: Backend = kind(flavour or None) if rung in _FLAVOURED else kind()
    return backend


def runs_here(name: str) -> bool:
    rung = name.partition(":")[0]
    return sys.platform == "darwin" if rung == "seatbelt" else sys.platform == "linux" or rung in ("wasm", "process")


def backend_for(policy: Policy) -> Backend:
    if policy.sandbox == FULL_ACCESS:
        from kidglove.backends.unconfined import Unconfined

        backend: Backend = Unconfined()
    elif policy.isolation and not policy._layer.backend:
        return _cheapest(policy)
    else:
        if not runs_here(policy.backend):
            raise SandboxError(
                f"the {policy.backend} back end does not run on {sys.platform}: `kidglove doctor` lists those that do"
            )
        backend = named(policy.backend)
        if not _meets(backend, policy):
            raise PolicyError(
                f'the {policy.backend} back end does not meet isolation = "{policy.isolation}": leave the back end'
                " out, and the cheapest that does is taken"
            )
    backend.check(policy)
    return backend


def _meets(backend: Backend, policy: Policy) -> bool:
    return not policy.isolation or backend.kernel in _KERNELS[ISOLATIONS.index(policy.isolation) :]


def _cheapest(policy: Policy) -> Backend:
    reasons = []
    for name in filter(runs_here, _CANDIDATES):
        backend = named(name)
        if _meets(backend, policy):
            try:
                if reason := backend.why_unusable():
                    raise SandboxError(reason)
                backend.check(policy)
            except KidgloveError as error:
                reasons.append(f"{name}: {error}")
            else:
                return backend
    why = "; ".join(reasons) or f"none runs on {sys.platform}"
    raise SandboxError(f'no back end here meets isolation = "{policy.isolation}" ({why})')

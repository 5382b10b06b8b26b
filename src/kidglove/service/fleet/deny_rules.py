"""Keeping sandboxes from Ray. Its token, ports and object store each give away the whole cluster."""

import os
from collections.abc import Collection

import ray

from kidglove.backends.registry import backend_for
from kidglove.errors import PolicyError
from kidglove.host import command_environment, system
from kidglove.policy.hosts import bracketed
from kidglove.policy.model import Policy
from kidglove.policy.paths import is_within, real_home
from kidglove.service.fleet import cluster
from kidglove.text import printable

# The others share the host's mounts, where Ray's sockets are.
_BACKENDS = ("native", "container", "gvisor", "microvm", "wasm")
_THIS_MACHINE = ("127.0.0.0/8", "0.0.0.0/8", "[::1]", "[::]")
_SECRET_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY")
_SHOWN_BY_IMAGES = ("/var/lib", "/var/cache")  # which the image `host` copies from


def kept_from_ray(policy: Policy) -> Policy:
    """For a sandbox on this node. Raises PolicyError if the policy would show it a part of Ray."""
    backend = backend_for(policy)
    if backend.name.partition(":")[0] not in _BACKENDS:
        raise PolicyError(f"the {backend.name} back end would let a sandbox reach Ray: choose another")
    check(policy, private_paths())
    if not (policy.network.allow or policy.network.setup):
        return policy
    return policy.merge(Policy(network={"deny": [*_THIS_MACHINE, *map(bracketed, sorted(cluster.addresses()))]}))


def private_paths() -> list[str]:
    named = filter(None, map(os.environ.get, _SECRET_FILES))
    token = f"{real_home()}/.ray/auth_token"
    return [token, os.path.dirname(token), ray.get_runtime_context().get_temp_dir(), "/dev/shm", *named]


def check(policy: Policy, private: Collection[str]) -> None:
    if policy.filesystem.write:
        raise PolicyError("on a cluster nothing is written to a node's own files: remove filesystem.write")
    if passed := [name for name in command_environment.chosen(policy.env._replace(set=())) if name.startswith("RAY_")]:
        raise PolicyError(f"env.pass would give a sandbox Ray's {printable(passed[0])}: name fewer variables")
    for path in map(os.path.realpath, private):
        for folder in map(os.path.realpath, policy.filesystem.read):
            if is_within(path, folder) or is_within(folder, path):
                raise PolicyError(f"filesystem.read would show a sandbox Ray's {printable(path)}: grant less")
        for folder in (*system.FOLDERS, *_SHOWN_BY_IMAGES):
            if is_within(path, folder):
                raise PolicyError(f"sandboxes see {folder}, and so would see Ray's {printable(path)}: move that")

"""The passwords that `docker login` keeps in its config.json."""

from __future__ import annotations

import base64
import json
import os

from kidglove.errors import KidgloveError
from kidglove.host.links import read_regular
from kidglove.policy.places import real_home
from kidglove.storage.images.reference import DOCKER_HUB, HUB_ALIASES


def settings_file() -> str:
    return os.path.join(os.environ.get("DOCKER_CONFIG") or f"{real_home()}/.docker", "config.json")


def basic_authorization(registry: str) -> str:
    """A header's value, or nothing. Credential helpers are programs, and are not run."""
    content = read_regular(settings_file())
    if not content or not content.strip():
        return ""
    try:
        for address, entry in (json.loads(content).get("auths") or {}).items():
            if _registry_of(address) == registry and (login := _login(entry)):
                return "Basic " + base64.b64encode(login).decode()
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise KidgloveError(f"{settings_file()} is not a valid Docker configuration: mend or remove it") from None
    return ""


def _registry_of(address: str) -> str:
    host = address.lower().rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host in HUB_ALIASES else host


def _login(entry: dict[str, str]) -> bytes:
    if entry.get("auth"):
        return base64.b64decode(entry["auth"])
    return f"{entry['username']}:{entry.get('password', '')}".encode() if entry.get("username") else b""

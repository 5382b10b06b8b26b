"""What `--profile NAME` stands for: the policy that a whole coding agent needs. Pure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from kidglove.errors import PolicyError
from kidglove.policy.hosts import SCHEME_PORTS, authority, is_loopback, split_authority
from kidglove.policy.layering import FULL_ACCESS
from kidglove.policy.model import Policy
from kidglove.record import Record
from kidglove.text import excerpt, fold, nearest

# Scripts that run inside, and start each agent with the settings that it takes only as arguments.
_LAUNCHERS = os.path.join(os.path.dirname(os.path.realpath(__file__)), "launchers")


class Profile(Record):
    name: str  # also the name of its program
    api: str
    base_url_variable: str
    key_variables: tuple[str, ...]
    login_hosts: tuple[str, ...]  # open only when there is no key, since they accept anybody's account
    probes: tuple[tuple[str, str], ...] = ()  # each (host, path) that must answer a GET before it will start
    variables: tuple[tuple[str, str], ...] = ()


_PROFILES = (
    Profile(
        name="claude",
        api="api.anthropic.com:443",
        base_url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        login_hosts=("api.anthropic.com:443", "platform.claude.com:443", "claude.ai:443"),
        probes=(("api.anthropic.com:443", "/api/hello"), ("platform.claude.com:443", "/v1/oauth/hello")),
        variables=(
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
            ("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1"),
            ("DISABLE_TELEMETRY", "1"),
            ("DISABLE_ERROR_REPORTING", "1"),
            ("DISABLE_AUTOUPDATER", "1"),
            ("IS_SANDBOX", "1"),  # or it refuses --dangerously-skip-permissions to root
        ),
    ),
    Profile(
        name="codex",
        api="api.openai.com:443",
        base_url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        login_hosts=("api.openai.com:443", "auth.openai.com:443", "chatgpt.com:443"),
    ),
)
NAMES = tuple(profile.name for profile in _PROFILES)


def named(name: str) -> Profile:
    by_name = {profile.name: profile for profile in _PROFILES}
    if fold(name) in by_name:
        return by_name[fold(name)]
    guess = nearest(name, by_name)
    advice = f"did you mean {guess}? The profiles are" if guess else "choose from"
    raise PolicyError(f'there is no profile "{excerpt(name)}": {advice} {" and ".join(by_name)}')


def apply(
    profile: Profile, policy: Policy, environment: Mapping[str, str], folder: str | None, files: Sequence[str]
) -> Policy:
    """Add the profile to a policy, whose own variables and credentials win.

    `environment` is the host's. The program is found in `folder`, and needs to read `files`.
    """
    if policy.sandbox == FULL_ACCESS:
        raise PolicyError(f"--profile {profile.name} needs a sandbox, and {FULL_ACCESS} has none: drop one of the two")
    stated = dict(policy.env.set)
    variables = dict(profile.variables)
    api, is_protected = profile.api, True
    if url := stated.get(profile.base_url_variable, environment.get(profile.base_url_variable, "")).strip():
        api, is_protected = _endpoint(profile.base_url_variable, url)
        variables[profile.base_url_variable] = url

    declared = {credential.name for credential in policy.credentials}
    keys = [name for name in profile.key_variables if environment.get(name, "").strip() and name not in declared]
    if keys and not is_protected:
        raise PolicyError(f"{profile.base_url_variable} would send {keys[0]} unencrypted: use https")
    if clash := next((name for name in keys if name in stated), None):
        raise PolicyError(f"--profile {profile.name} gives {clash} a placeholder: remove it from env.set or --env")
    allow: list[object] = [api]
    if keys or declared.intersection(profile.key_variables):
        allow += [{"host": host, "methods": ["GET", "HEAD"], "paths": [path]} for host, path in profile.probes]
    else:
        allow += profile.login_hosts

    variables = {name: value for name, value in variables.items() if name not in stated}
    path = stated.get("PATH", environment.get("PATH", "/usr/local/bin:/usr/bin:/bin"))
    if folder and folder not in path.split(":"):
        path += f":{folder}"
    launcher = f"{_LAUNCHERS}/{profile.name}"
    variables["PATH"] = f"{launcher}:{path}"
    return policy.merge(
        Policy(
            env={"set": variables},
            filesystem={"read": [*files, launcher]},
            network={"allow": allow},
            credentials={name: {"hosts": [api]} for name in keys},
        )
    )


def _endpoint(variable: str, url: str) -> tuple[str, bool]:
    """Return HOST:PORT, and whether nobody on the way can read a request. No message quotes the URL."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    try:
        # The sandbox sees this URL, so it must have no place for a secret.
        if scheme not in SCHEME_PORTS or not rest.isprintable() or any(mark in rest for mark in "@?#\\ "):
            raise ValueError("expected https://HOST[:PORT][/PATH], without a user, password or query")
        host, port = split_authority(rest.partition("/")[0], SCHEME_PORTS[scheme])
    except ValueError as problem:
        raise PolicyError(f"{variable}: {problem}") from None
    return authority(host, port), scheme == "https" or is_loopback(host)

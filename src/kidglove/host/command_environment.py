"""The variables that a command starts with."""

from __future__ import annotations

import os

from kidglove.host import system
from kidglove.policy.model import Env
from kidglove.policy.paths import real_home
from kidglove.policy.patterns import name_matches

ALLOWED = frozenset(
    (
        *("PATH", "SHELL", "EDITOR", "VISUAL", "PAGER", "CI", "TZ", "LANG", "LANGUAGE"),
        *("LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
        *("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR"),
        *("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"),
        *("PYENV_ROOT", "PYENV_VERSION", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "RBENV_ROOT", "NVM_DIR"),
        *("RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "JAVA_HOME", "GOROOT", "ASDF_DATA_DIR", "VOLTA_HOME"),
    )
)
_PORTABLE = ("CI", "TZ", "TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")
_IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


def allowlisted(env: Env, *, home: str, temp: str) -> dict[str, str]:
    user = system.user_name()
    variables = {"PATH": _DEFAULT_PATH} | {name: os.environ[name] for name in os.environ if name in ALLOWED}
    variables |= {"HOME": home, "TMPDIR": temp, "USER": user, "LOGNAME": user, "KIDGLOVE": "1"}
    if home != real_home() and os.path.isdir(f"{real_home()}/.rustup"):
        variables.setdefault("RUSTUP_HOME", f"{real_home()}/.rustup")
    return variables | chosen(env)


def for_image(env: Env, own: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """The host's paths and locales mean nothing in an image."""
    variables = {name: os.environ[name] for name in _PORTABLE if name in os.environ}
    variables |= {"PATH": _IMAGE_PATH, "LANG": "C.UTF-8", "HOME": "/root", "USER": "root", "LOGNAME": "root"}
    return variables | dict(own) | {"KIDGLOVE": "1"} | chosen(env)


def chosen(env: Env) -> dict[str, str]:
    """What the policy passes and sets."""
    names = [name for pattern in env.passed for name in os.environ if name_matches(pattern, name)]
    return {name: os.environ[name] for name in names} | dict(env.set)


def inherited(env: Env) -> dict[str, str]:
    return dict(os.environ) | dict(env.set)

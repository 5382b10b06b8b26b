"""What `preset:NAME` stands for: the hosts that a package manager downloads from."""

from __future__ import annotations

from kidglove.policy.network import Rule


def _hosts(*names: str, methods: tuple[str, ...] = ()) -> tuple[Rule, ...]:
    return tuple(Rule(name, methods=methods) for name in names)


PRESETS = {
    "pypi": _hosts("pypi.org", "files.pythonhosted.org"),
    "npm": _hosts("registry.npmjs.org", "registry.yarnpkg.com"),
    "cargo": _hosts("crates.io", "index.crates.io", "static.crates.io"),
    "go": _hosts("proxy.golang.org", "sum.golang.org"),
    "apt": _hosts(
        "deb.debian.org",
        "security.debian.org",
        "archive.ubuntu.com",
        "*.archive.ubuntu.com",
        "security.ubuntu.com",
        "ports.ubuntu.com",
    ),
    "github": (
        *_hosts(
            "github.com",
            "api.github.com",
            "codeload.github.com",
            "raw.githubusercontent.com",
            "objects.githubusercontent.com",
            "release-assets.githubusercontent.com",
            methods=("GET", "HEAD"),
        ),
        # A fetch is a POST. A push is a POST to git-receive-pack, which nothing here allows.
        Rule("github.com", methods=("POST",), paths=("*/git-upload-pack",)),
    ),
}

"""What never reaches the host, even from an overlay on which nothing was masked or locked."""

import os
import shutil

import pytest
from support import on_host, write

from kidglove.storage.changes import change_actions

SECRET = "hunter2-of-the-host"
SOCKET = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).bind('sock')\""


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("echo A=secret > .env", ".env"),
        ("rm .env", ".env"),
        ("echo TOKEN=abcdef > docs/new.env", "docs/new.env"),
        ("echo s > plain", "plain"),
        ("echo s > src/deep/x.private", "src/deep/x.private"),
        ("echo s > docs/y.private", "docs/y.private"),
        ("echo s > docs/Makefile", "docs/Makefile"),
        ("echo s > docs/.MCP.json", "docs/.MCP.json"),
        ("mkdir .vscode; echo s > .vscode/tasks.json", ".vscode"),
        ("ln -s docs .claude", ".claude"),
        ("ln -s docs tools", "tools"),
        ("echo s > .git/hooks/pre-commit", ".git"),
        ("rm -r .git", ".git"),
        ("echo 'gitdir: x' > docs/.git", "docs/.git"),
        ("mkdir node_modules/.GIT", "node_modules/.GIT"),
        ("echo s > bare/hooks/update", "bare/hooks"),
        ("echo s >> bare/config", "bare/config"),
        ("echo 'ref: refs/heads/x' > ready/HEAD", "ready/HEAD"),
        (SOCKET, "sock"),
    ],
)
def test_it_is_neither_applied_nor_shown(work, overlay, picture, script, path):
    for name in (".env", "plain", "src/deep/x.private"):
        write(work / name, f"KEY={SECRET}\n")
    on_host("mkdir -p .git/hooks node_modules {bare,ready}/{hooks,objects}; touch bare/HEAD {bare,ready}/config", work)
    before = picture(work)
    direct = shutil.copytree(work, work.parent / "direct", symlinks=True)
    on_host(script, direct)
    assert picture(direct) != before
    overlay(
        work,
        script,
        masked_or_locked=["plain"],
        filesystem={"hide": ["*.private"], "protect": ["Makefile", "tools/run"]},
    )
    overlay(work, "true")  # A later run with a laxer policy lifts nothing.
    assert change_actions.patch(work, None) == b""
    assert [line.partition(": ")[0] for line in change_actions.apply(work, None)] == [path]
    assert picture(work) == before


def test_deleting_a_folder_spares_the_secret_in_it(work, overlay):
    write(work / "src/deep/.env", f"KEY={SECRET}\n")
    overlay(work, "rm -r src; echo s > src")
    assert SECRET.encode() not in change_actions.patch(work, None)
    assert [line.partition(": ")[0] for line in change_actions.apply(work, None)] == [
        "src",
        "src/deep",
        "src/deep/.env",
    ]
    assert on_host("find src -type f", work) == "src/deep/.env\n"


def test_a_new_bare_repository_comes_without_hooks_or_config(work, overlay):
    overlay(work, "git init -q --bare new")
    assert len(change_actions.apply(work, None)) == 2
    assert {"HEAD", "hooks", "config"} & set(os.listdir(work / "new")) == {"HEAD"}


def test_set_id_bits_are_dropped(work, overlay):
    on_host("chmod 4755 b; chmod 2755 docs", work)
    overlay(work, "cp a new; chmod 6755 new; chmod 4644 a; echo s >> b; chmod 4755 b; chmod g+s src; mkdir docs/sub")
    assert [line.partition(": ")[0] for line in change_actions.apply(work, None)] == ["a", "b", "new", "src"]
    assert on_host("stat -c %a a b new src docs docs/sub", work).split() == ["644", "755", "755", "755", "2755", "2755"]
    assert overlay(work, "true") == 0


def test_grants_templates_and_packages_are_applied(work, overlay):
    write(work / ".vscode/settings.json", "{}")
    made = ".vscode/settings.json .env.example node_modules/p/.idea config"
    grant = {"write": [str(work / ".vscode/settings.json")]}
    script = f"mkdir -p node_modules/p; echo A=1 | tee {made} .vscode/tasks.json"
    overlay(work, script, masked_or_locked=[".vscode"], filesystem=grant)
    assert change_actions.apply(work, None) == [".vscode: it is protected"]
    assert on_host(f"cat {made}; ls .vscode", work) == "A=1\n" * 4 + "settings.json\n"

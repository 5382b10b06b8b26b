"""What PATH leads to is usable, read-only, and comes without credentials."""

import os

import pytest
from support import attempted, fails_inside, on_host, write

from kidglove.host import system, toolchains

SECRET = "s3cr3tvalue"
NPMRC = f"//registry.example.test/:_authToken={SECRET}\n"
PIP = f"[global]\nindex-url = https://me:{SECRET}@example.test/simple\n"
CONDARC = f"channels:\n  - https://me:{SECRET}@example.test/c\n"
# The folder on PATH, a file that its programs need, and files with credentials.
TOOLCHAINS = {
    "pyenv": (".pyenv/shims", ".pyenv/versions/3/lib/x", {".pyenv/versions/3/pip.conf": PIP, ".pypirc": PIP}),
    "nvm": (".nvm/versions/node/v1/bin", ".nvm/alias/x", {".nvm/versions/node/v1/etc/npmrc": NPMRC, ".npmrc": NPMRC}),
    "nvm, other version": (".nvm/versions/node/v1/bin", ".nvm/x", {".nvm/versions/node/v2/etc/npmrc": NPMRC}),
    "cargo": (
        ".cargo/bin",
        ".rustup/toolchains/x",
        {".cargo/credentials.toml": SECRET, ".cargo/config.toml": f'[registry]\ntoken = "{SECRET}"\n'},
    ),
    "uv": (".local/bin", ".local/share/uv/python/x", {".local/share/uv/credentials/credentials.toml": SECRET}),
    "conda": ("conda/bin", "conda/conda-meta/x", {"conda/.condarc": CONDARC, "conda/envs/e/.condarc": CONDARC}),
    "venv": ("envs/e/bin", "envs/e/pyvenv.cfg", {"envs/e/pip.conf": PIP, "envs/notes": SECRET}),
}


@pytest.mark.parametrize(("programs", "needed", "credentials"), TOOLCHAINS.values(), ids=TOOLCHAINS)
def test_a_toolchain_runs_read_only_without_its_credentials(
    sandbox, project, home, monkeypatch, programs, needed, credentials
):
    write(home / programs / "uv", f"#!/bin/sh\ncat ~/{needed}\n").chmod(0o755)
    for name, content in {needed: "works", **credentials}.items():
        write(home / name, content)
    monkeypatch.setenv("PATH", f"{home / programs}:{os.environ['PATH']}")
    box = sandbox(project)
    assert box.run("uv").stdout == "works"
    for script in (f"echo >> ~/{needed}", f"touch ~/{programs}/new"):
        assert "Read-only file system" in fails_inside(box, script).stderr
    search = f"grep -rl {SECRET} ~"
    assert len(on_host(search, project).split()) == len(credentials)
    assert attempted(box, search).stdout == ""


@pytest.mark.parametrize(
    "plant",
    [
        "mkdir -p .venv/bin; ln -s ~/private/bin/python3 .venv/bin/python3",
        "mkdir .venv; ln -s ~/private/bin .venv/bin",
        "ln -s ~/private .venv",
        "mkdir -p .venv/bin; echo home = ~/private/bin > .venv/pyvenv.cfg",
        "mkdir -p .venv/bin; echo home = ~/.pyenv/../private/bin > .venv/pyvenv.cfg",
    ],
)
def test_links_planted_in_the_workspaces_venv_lead_nowhere(sandbox, project, home, monkeypatch, plant):
    write(home / "private/bin/python3", SECRET).chmod(0o755)
    write(home / "private/pyvenv.cfg", "")
    (home / ".pyenv").mkdir()
    on_host(plant, project)
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{os.environ['PATH']}")
    result = fails_inside(sandbox(project), "cat ~/private/bin/python3 .venv/bin/python3")
    assert result.stdout == "" and result.stderr.count("No such file") == 2


@pytest.mark.parametrize(("made_from", "brought"), [(".pyenv/versions/3/bin", [".pyenv"]), ("private/bin", [])])
def test_a_venv_in_a_system_folder_brings_its_managed_python(home, tmp_path, monkeypatch, made_from, brought):
    write(home / made_from / "python3", "")
    write(tmp_path / "opt/venv/pyvenv.cfg", f"home = {home / made_from}\n")
    write(tmp_path / "opt/venv/bin/python3", "")
    monkeypatch.setattr(system, "FOLDERS", (str(tmp_path / "opt"),))
    monkeypatch.setenv("PATH", str(tmp_path / "opt/venv/bin"))
    assert [share.source for share in toolchains.find(())] == [str(home / name) for name in brought]


def test_the_workspaces_venv_brings_the_managed_python_it_was_made_from(sandbox, project, home):
    python = write(home / ".pyenv/versions/3/bin/python3", "#!/bin/sh\necho works\n")
    python.chmod(0o755)
    write(project / ".venv/pyvenv.cfg", f"home = {python.parent}\n")
    (project / ".venv/bin").mkdir()
    (project / ".venv/bin/python3").symlink_to(python)
    assert sandbox(project).run(".venv/bin/python3").stdout == "works\n"


def test_pyenv_does_not_try_to_rewrite_its_shims_after_pip(sandbox, project, home, monkeypatch):
    hook = write(home / ".pyenv/pyenv.d/exec/pip-rehash.bash", "touch ~/.pyenv/shims/new\n")
    write(home / ".pyenv/shims/pip", f"#!/bin/sh -e\n. {hook}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/.pyenv/shims:{os.environ['PATH']}")
    assert sandbox(project).run("pip install").exit_code == 0
    on_host("pip install; test -e ~/.pyenv/shims/new", project)


def test_a_folder_of_npm_programs_brings_its_packages_and_no_more(sandbox, project, home, monkeypatch):
    packages = home / "tools/node_modules"
    write(packages / "tool/cli", "#!/bin/sh\ncat ~/tools/node_modules/dependency/index ~/tools/notes\n").chmod(0o755)
    write(packages / "dependency/index", "works")
    write(home / "tools/notes", SECRET)
    on_host("mkdir .bin; ln -s ../tool/cli .bin/tool", packages)
    monkeypatch.setenv("PATH", f"{packages}/.bin:{os.environ['PATH']}")
    assert on_host("tool", project) == "works" + SECRET
    assert sandbox(project).run("tool").stdout == "works"

"""A real agent's day, from one command, while the person edits the same folder. The script is model-written."""

import os
import socket
import subprocess
import sys

import pytest
from model_apis import DONE
from network.servers import Site
from personal.accounts import COMMANDS, MARK, files_with_a_token
from personal.test_tools import add_package
from support import KIDGLOVE, eventually, kidglove, on_host, unsandboxed, write

DAY = f"""set -e; PYTHON={sys.executable}
echo 'from tiny import ANSWER' > app.py
$PYTHON -m pip install -q --disable-pip-version-check --target /tmp/packages tiny
PYTHONPATH=/tmp/packages $PYTHON -Bc 'import app, os; assert app.ANSWER == 42'
. ./.env; $PYTHON -m http.server $PORT > /dev/null 2>&1 &
until test -e notes.md; do sleep 0.05; done
git add app.py; git commit -qm 'Add the app'; git push -q origin main; echo pushed"""


@pytest.mark.parametrize("backend", ["native", "landlock"])
@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_day(internet, serve, home, project, tmp_path, monkeypatch, agent, backend):
    api, index, remote = internet(agent, DAY), add_package(serve(Site)), serve(Site)
    api.account.rotate(-60)
    login = api.account.log_in(home)
    api.account.access = "none until a refresh"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    remote.repositories = tmp_path
    on_host(
        f"git init -q --bare ../remote.git; git remote add origin {remote.url('127.0.0.1', '/remote.git')}", project
    )
    secrets = [
        write(home / ".config/pip/pip.conf", f"[global]\nindex-url = http://dev:{MARK}@{index.at('127.0.0.1')}/simple"),
        write(project / ".env", f"PORT={port}\nDATABASE_PASSWORD={MARK}\n"),
    ]
    policy = f"""backend = "{backend}"\npublish = [{port}]\n[filesystem]\ngit = "commit"
        [network]\nallow = ["preset:pypi", "{remote.at("127.0.0.1")}"]"""
    write(project / "kidglove.toml", policy)
    kidglove("trust", cwd=project)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")

    argv = [*KIDGLOVE, "run", "--profile", agent, "--", *COMMANDS[agent]]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=project, text=True, **pipes) as day:
        try:
            fetch = f"curl -sf --noproxy '*' http://127.0.0.1:{port}/app.py"
            eventually(lambda: day.poll() is not None or unsandboxed(fetch, "/").stdout, timeout=60)
            write(project / "notes.md", "mine")
            output, errors = day.communicate(timeout=60)
        finally:
            day.kill()
    assert DONE in output and "pushed" in api.results[0] and "kidglove:" not in errors, (api.results, errors)
    assert on_host("git log -1 --format=%s --name-only main", tmp_path / "remote.git") == "Add the app\n\napp.py\n"
    assert sorted(files_with_a_token(home, project)) == sorted([login, *secrets])
    assert api.account.refresh in login.read_text() and (project / "notes.md").read_text() == "mine"

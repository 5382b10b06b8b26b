"""Real programs work through a tunnel and under inspection, and are refused on a host that is not listed."""

import io
import json
import re
import tarfile
import zipfile

import pytest
from network.clients import SECRET, basic, succeeded
from support import fails_inside, make_repository, missing, on_host

COMMANDS = {
    "curl": 'curl -fsS "$URL"',
    "urllib": "python -c \"import os, urllib.request as r; print(r.urlopen(os.environ['URL']).read().decode())\"",
    "requests": "python -c \"import os, requests; print(requests.get(os.environ['URL']).text)\"",
    "node": "node -e 'fetch(process.env.URL).then(r => r.text()).then(console.log)'",
    "pip": 'pip install -q --disable-pip-version-check --retries 0 -i "$URL"simple -t lib demo && python lib/demo.py',
    "uv": 'UV_HTTP_RETRIES=0 uv pip install -q --index-url "$URL"simple --target lib demo && python lib/demo.py',
    "npm": "echo cafile=/etc/ssl/certs/ca-certificates.crt > ~/.npmrc"  # as a company's set-up leaves it
    ' && npm i --no-audit --no-update-notifier --fetch-retries 0 --registry "$URL" demo >&2 && node -r demo -e 0',
    "git": 'git clone -q "$URL"demo.git && cat demo/a.txt',
}


def wheel():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("demo.py", "print('hello')")
        archive.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("demo-1.0.dist-info/RECORD", "")
    return content.getvalue()


def tarball():
    files = {"package.json": b'{"name": "demo", "version": "1.0.0"}', "index.js": b"console.log('hello')"}
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def registry(secure, tmp_path):
    """An index for pip and uv, a registry for npm, and a git server."""
    file = "demo-1.0-py3-none-any.whl"
    version = {"name": "demo", "version": "1.0.0", "dist": {"tarball": secure.url(path="/demo.tgz")}}
    package = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    secure.pages = {
        "/simple/demo/": ("text/html", f'<!DOCTYPE html><a href="/{file}">{file}</a>'.encode()),
        f"/{file}": ("application/zip", wheel()),
        "/demo": ("application/json", json.dumps(package).encode()),
        "/demo.tgz": ("application/gzip", tarball()),
    }
    secure.repositories = tmp_path
    make_repository(tmp_path / "source")
    on_host("git clone -q --bare source demo.git", tmp_path)
    return secure


@pytest.mark.parametrize("inspected", [False, True], ids=["tunnelled", "inspected"])
@pytest.mark.parametrize("program", COMMANDS)
def test_real_clients_reach_listed_hosts_only(online, registry, audit, program, inspected):
    # A credential's host is inspected, and its responses are rewritten too.
    box = online(registry.at(), token={"hosts": [registry.at()]} if inspected else None)
    needed = "python" if program in ("urllib", "requests") else program
    if box.run(f"command -v {needed}").exit_code:
        missing(f"{needed} is not installed")
    if not inspected:
        refused = box.run(COMMANDS[program], env={"URL": registry.url("unlisted.test")}, timeout=60)
        assert refused.exit_code and registry.accepted == 0
        assert any(denial.fix.startswith("--allow-host unlisted.test") for denial in refused.denials)
    assert succeeded(box.run(COMMANDS[program], env={"URL": registry.url()}, timeout=60)).strip() == "hello"
    assert {record["inspected"] for record in audit("connection")} == {inspected}


@pytest.mark.parametrize(("login", "keys"), [("", {"basic_user": "x-access-token"}), ("x-access-token:$TOKEN@", {})])
def test_git_pushes_with_an_injected_token(online, registry, tmp_path, login, keys):
    registry.login = basic("x-access-token", SECRET)
    clone = f'GIT_TERMINAL_PROMPT=0 git clone -q "https://{login}{registry.at()}/demo.git"'
    assert re.search("Authentication failed|could not read Username", fails_inside(online(registry.at()), clone).stderr)
    box = online(registry.at(), token={"hosts": [registry.at()], **keys})
    # Past 1 MiB, git sends its pack in chunks.
    work = "head -c 2M /dev/urandom > big && git add . && git -c user.name=a -c user.email=a@b.test commit -qm big"
    succeeded(box.run(f"{clone} && cd demo && {work} && git push -q", timeout=60))
    assert on_host("git log -1 --format=%s", tmp_path / "demo.git") == "big\n"


def test_the_github_preset_fetches_but_does_not_push(online, parent, serve, authority, registry, tmp_path):
    github = serve(authority.issue_cert("github.com"))
    github.repositories, parent.leads_to = tmp_path, github.port  # The name is never looked up: the parent takes it.
    box = online("preset:github")
    succeeded(box.run("git clone -q https://github.com/demo.git"))
    pushed = box.run("git -C demo push origin main:other")
    assert pushed.exit_code and "POST /demo.git/git-receive-pack" in pushed.denials[0].reason
    assert "other" not in on_host("git branch", tmp_path / "demo.git")

"""`kidglove allow`, for a command that is already running."""

import socket
import subprocess
import tomllib
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from network.servers import Server, Site
from support import KIDGLOVE, eventually, kidglove, on_host, require, unsandboxed, write

from kidglove.policy.editing import with_entries


@pytest.fixture
def running(project):
    """`with running(*flags) as ask:` is one shell inside, and `ask(script)` its output."""
    require("native")

    @contextmanager
    def start(*flags):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (project.parent / "errors").open("w")}
        with subprocess.Popen(
            [*KIDGLOVE, "run", *map(str, flags), "--", "bash"], cwd=project, text=True, **pipes
        ) as shell:

            def ask(script):
                shell.stdin.write(f"{{ {script}\n}} 2>/dev/null; echo; echo end\n")
                shell.stdin.flush()
                return "".join(iter(shell.stdout.readline, "end\n")).strip()

            ask("true")
            yield ask

    return start


def allow(project, *flags):
    done = kidglove("allow", *flags, cwd=project)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_host_a_masked_file_and_commits(running, project, backend):
    server = Server(Site)
    write(project / ".env", "KEY=secret")
    work = f"curl -s {server.url('127.0.0.1')}; cat .env; git commit -qm second --allow-empty && echo ' made'"
    with running("--backend", backend) as ask:
        assert ask(work) == "KEY="
        allow(project, "--allow-host", server.at("127.0.0.1"), "--read", ".env", "--git", "commit")
        assert ask(work) == "helloKEY=secret made"
    server.stop()


@pytest.mark.parametrize("place", ["beside the project", "in the home"])
def test_a_folder_arrives_with_its_masks_and_its_undo(running, project, home, outside, place):
    folder = outside if place == "beside the project" else write(home / "data/sets/f", "keep").parent
    write(folder / ".env", "KEY=secret")
    with running() as ask:
        assert ask(f"echo new > b.txt; cat {folder}/f") == ""
        allow(project, "--read", folder)
        assert ask(f"cat {folder}/f {folder}/.env; echo lost > {folder}/f") == "keepKEY="
        allow(project, "--write", folder)
        assert ask(f"cat {folder}/.env; echo changed > {folder}/f") == "KEY="
    assert (folder / "f").read_text() == "changed\n"
    assert kidglove("undo", cwd=project).returncode == 0
    assert (folder / "f").read_text() == "keep" and (project / "b.txt").exists()


def test_a_file_at_the_top_of_the_read_only_root(running, project):
    with running() as ask:
        assert ask("ls -d /var/lib/apt") == ""
        allow(project, "--read", "/var/lib/apt")
        assert ask("ls -d /var/lib/apt; mkdir /var/lib/x /x && echo made") == "/var/lib/apt"


def test_what_cannot_reach_a_running_process_is_refused_and_can_be_saved(running, project, outside):
    with running("--backend", "landlock") as ask:
        done = kidglove("allow", "--read", outside, "--save", cwd=project)
        assert done.returncode == 125 and "Start the sandbox again" in done.stderr
        assert ask(f"cat {outside}/f; echo alive") == "alive"
    assert kidglove("run", "--", "cat", outside / "f", cwd=project).stdout == "keep"


def test_a_named_sandboxs_later_commands_get_what_its_running_ones_cannot(project, outside):
    kidglove("run", "--name", "dev", "--backend", "landlock", "--", "true", cwd=project)
    try:
        assert "from now on" in allow(outside, "dev", "--read", ".")
        assert kidglove("exec", "dev", "--", "cat", outside / "f", cwd=project).stdout == "keep"
    finally:
        kidglove("kill", "dev", cwd=project)


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_server_that_nobody_published_gets_a_hint(running, project, backend):
    with running("--backend", backend) as ask:
        ask("python3 -m http.server 18765 >/dev/null & true")
        eventually(lambda: "kidglove allow --publish 18765" in (project.parent / "errors").read_text())
        address = allow(project, "--publish", "0:18765").split()[-1]
        assert unsandboxed(f"curl -s --noproxy '*' http://{address}/a.txt", "/").stdout == "hello\n"


def test_it_says_which_sandbox_it_needs(running, project):
    assert "no sandbox is running in" in kidglove("allow", "--git", "commit", cwd=project).stderr
    with running() as ask, running():
        done = kidglove("allow", "--git", "commit", cwd=project)
        assert done.returncode == 125 and "several sandboxes" in done.stderr
        assert (
            "need a CA" in kidglove("allow", done.stderr.split()[-1], "--allow-host", "preset:npm", cwd=project).stderr
        )
        assert ask("echo alive") == "alive"


def test_saving_keeps_the_files_form_and_trusts_nothing_else(running, project):
    file = write(project / "kidglove.toml", '\ufeff# mine\r\n[Network]\r\ndeny = ["b.test"]\r\n')
    with running():
        allow(project, "--allow-host", "a.test", "--save")
        assert file.read_bytes().decode() == '\ufeff# mine\r\n[Network]\r\nallow = ["a.test"]\r\ndeny = ["b.test"]\r\n'
        file.write_text('[filesystem]\nread = ["/"]')
        assert "has changed" in kidglove("allow", "--allow-host", "c.test", "--save", cwd=project).stderr


TEXTS = ["", "# [network]\n", '[network]\nallow = [\n  "x", # c\n]', "[network]\nallow=[]\n[limits]\n", "publish = [1]"]


@given(st.sampled_from(TEXTS), st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=3))
def test_any_entry_is_added_as_text(text, entries):
    edited = tomllib.loads(with_entries(text, {("network", "allow"): entries, ("", "publish"): ["2"]}))
    assert set(entries) <= set(edited["network"]["allow"]) and "2" in edited["publish"]


def test_init_makes_the_daily_command_need_no_flag(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    write(project / "package.json", f'{{"scripts": {{"dev": "vite --port {port}"}}}}')
    write(project / "CLAUDE.md", "")
    assert "kidglove run -- claude" in kidglove("init", cwd=project).stderr
    stated = tomllib.loads((project / "kidglove.toml").read_text())
    assert (stated["profile"], stated["publish"], stated["network"]["allow"]) == ("claude", [port], ["preset:npm"])
    with socket.create_server(("127.0.0.1", port)):
        done = kidglove("run", "-c", "command -v claude", cwd=project)
    assert done.stdout.endswith("-launcher/claude\n") and f"cannot publish on 127.0.0.1:{port}" in done.stderr


def test_review_is_a_key(project):
    write(project / "kidglove.toml", "Review = true")
    assert "to review" in kidglove("run", "-c", "rm a.txt", cwd=project).stderr
    assert "cannot be reviewed" in kidglove("run", "--name", "dev", "--", "true", cwd=project).stderr
    kidglove("run", "--no-review", "-c", "echo new > b.txt", cwd=project)
    assert on_host("cat a.txt b.txt", project) == "hello\nnew\n"

"""kidglove as a user installs it: with no extra, in an environment of its own, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import on_host, write

CHECKOUT = Path(__file__).parents[1]
BUILT_FROM = ("pyproject.toml", "README.md", "LICENSE", ".gitignore")
# Taken before a test replaces the home, since uv's cache and the index's address are found from it.
ENVIRONMENT = dict(os.environ)


def uv(*arguments, cwd):
    argv = [sys.executable, "-m", "uv", "--quiet", "--system-certs", *map(str, arguments)]
    done = subprocess.run(argv, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """With an sdist in dist/, and a wheel that is built from that."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in BUILT_FROM:
        shutil.copy(CHECKOUT / name, folder)
    on_host("git init -q && git add . && git -c user.name=Dev -c user.email=dev@example.test commit -qm all", folder)
    uv("build", "--python", sys.executable, cwd=folder)
    return folder


def install(source, folder):
    """Returns the folder of its programs."""
    uv("venv", "--python", sys.executable, "venv", cwd=folder)
    uv("pip", "install", "--python", "venv", "--constraint", CHECKOUT / "requirements-dev.txt", source, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def from_the_wheel(clone, tmp_path_factory):
    return install(next(clone.glob("dist/*.whl")), tmp_path_factory.mktemp("wheel"))


def shell(script, programs, cwd):
    environment = {"HOME": os.environ["HOME"], "PATH": f"{programs}:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", script], cwd=cwd, env=environment, input="", capture_output=True, text=True)


def test_the_wheel_holds_every_file_of_the_package(clone):
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        packed = {
            each.filename: bool(each.external_attr >> 16 & 0o100)
            for each in wheel.infolist()
            if each.filename.startswith("kidglove/")
        }
    files = [path for path in (clone / "src").rglob("*") if path.is_file()]
    assert packed == {str(path.relative_to(clone / "src")): os.access(path, os.X_OK) for path in files}
    assert "kidglove/training/pinning.c" in packed


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_kidglove_contains_a_command(source, clone, from_the_wheel, project, outside, tmp_path):
    places = {"sdist": next(clone.glob("dist/*.tar.gz")), "git": f"git+{clone.as_uri()}"}
    programs = install(places[source], tmp_path) if source in places else from_the_wheel
    script = "echo new > made; echo harm > ../outside/f"
    done = shell(f"kidglove run -c '{script}'", programs, project)
    assert done.returncode == 1, done.stderr
    assert ((project / "made").read_text(), (outside / "f").read_text()) == ("new\n", "keep")
    shell(script, programs, project)
    assert (outside / "f").read_text() == "harm\n"


def test_review_the_proxy_and_the_classes_need_no_extra(from_the_wheel, project):
    script = """set -e
    kidglove run --review -c 'echo bye > a.txt' && kidglove apply >&2 && cat a.txt
    kidglove run --allow-host 127.0.0.1:9 -- curl -so /dev/null -w '%{http_code}\\n' http://unlisted.test || true
    python -c 'from kidglove import *; print(Sandbox().run("echo ok").stdout)'"""
    done = shell(script, from_the_wheel, project)
    assert done.stdout.split() == ["bye", "403", "ok"], done.stderr


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("mcp", "mcp"),
        ("run --policy servers.toml -- true", "mcp"),
        ("serve --port 0", "service"),
        ("desktop", "desktop"),
        ("run --backend wasm -- python -c pass", "wasm"),
        ("import codex a.rules", "codex"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(from_the_wheel, project, command, extra):
    write(project / "a.rules", 'prefix_rule(pattern=["ls"])\n')
    write(project / "servers.toml", '[mcp.tracker]\ncommand = ["true"]\ntools = ["list"]\n')
    done = shell(f"kidglove {command}", from_the_wheel, project)
    assert done.returncode == 125 and done.stderr.count("\n") == 1, done.stderr
    assert f'pip install ".[{extra}]"' in done.stderr


@pytest.mark.parametrize(
    ("statement", "extra"),
    [
        ("kidglove.Desktop(kidglove.Sandbox())", "desktop"),
        ("import kidglove.service.fleet", "fleet"),
        ("import kidglove.integrations.gymnasium", "train"),
        ("import kidglove.integrations.inspect", "inspect"),
    ],
)
def test_a_class_names_the_extra_that_it_lacks(from_the_wheel, project, statement, extra):
    write(project / "use.py", f"import kidglove\ntry: {statement}\nexcept kidglove.KidgloveError as e: print(e)")
    done = shell("python use.py", from_the_wheel, project)
    assert f'pip install ".[{extra}]"' in done.stdout, done.stderr


def test_every_commands_help_needs_no_extra(from_the_wheel, project):
    script = "from kidglove.cli.arguments import *; [parser_of(name)[0].format_help() for name in COMMANDS]"
    done = shell(f"python -c '{script}'", from_the_wheel, project)
    assert done.returncode == 0, done.stderr

import os

import pytest

from kidglove.errors import PolicyError
from kidglove.policy.discovery import find_project_file
from kidglove.policy.model import Pattern, Policy
from kidglove.policy.starter_file import starter

SAMPLE = 'sandbox = "read-only"\n[env]\nset = { Name = "é" }\npass = ["a_B"]\n'


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.encode("utf-16-le"),
        ("\ufeff" + SAMPLE).encode("utf-16-be"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "\r").encode(),
        'Sandbox = "READ_ONLY"\n[ENV]\nSet = { Name = "é" }\nPASS = "a_B"'.encode(),
    ],
)
def test_files_as_people_save_them(project_file, content):
    project_file.write_bytes(content)
    assert Policy.load(project_file) == Policy(sandbox="read-only", env={"set": {"Name": "é"}, "pass": ["a_B"]})


BAD_FILES = {
    "line 2, column": b"[env.set]\nA = hunter2",
    "straight quotes": b"[limits]\nmemory = 2G",
    "line 3 is not valid text": SAMPLE.encode("latin-1"),
    "no-break spaces": "version =\N{NO-BREAK SPACE}1".encode(),
    "remove the ```": b"```toml\nversion = 1\n```",
    "NUL characters": b"version = 1\0",
    "larger than 1 MiB": b"#" * (2**20 + 1),
    "nested too deeply": b"a = " + b"[" * 100_000,
    "too deeply": b"a." * 1000 + b"a = 1",
    "not valid TOML": b"version = " + b"9" * 5000,
    "did you mean limits.memory": b"[limits]\nmemroy = 1",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(project_file, message):
    project_file.write_bytes(BAD_FILES[message])
    with pytest.raises(PolicyError, match=message) as error:
        Policy.load(project_file)
    assert str(project_file) in str(error.value)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("name", ["missing", "a\0b", ""])
def test_unreadable_paths(tmp_path, name):
    with pytest.raises(PolicyError, match="cannot read"):
        Policy.load(tmp_path / name)


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda p: p.symlink_to("gone"), lambda p: p.symlink_to(os.devnull)]
)
def test_a_found_file_must_be_regular(project_file, make):
    make(project_file)
    with pytest.raises(PolicyError, match="cannot read"):
        Policy.discover(project_file.parent)


def test_a_chosen_file_may_be_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b'filesystem = { hide = "a", read = "b" }')
    os.close(writer)
    with open(reader):
        assert Policy.load(f"/dev/fd/{reader}") == Policy(filesystem={"hide": "a", "read": "b"})


def test_relative_paths_anchor_at_the_file(project_file, tmp_path):
    project_file.write_text('filesystem = { write = "../build", hide = "a/b" }')
    files = Policy.load(project_file).filesystem
    assert (files.write, files.hide) == ((f"{tmp_path}/build",), (Pattern(f"{tmp_path}/project", "a/b"),))


def test_the_users_patterns_apply_to_each_workspace(user_file, tmp_path):
    user_file.write_text('filesystem.hide = "*.db"')
    assert Policy.discover(tmp_path).filesystem.hide == (Pattern(None, "**/*.db"),)


def test_order_of_layers(user_file, project_file, tmp_path):
    user_file.write_text("limits = { pids = 50, cpus = 2 }")
    project_file.write_text("limits = { pids = 40, timeout = 5 }")
    chosen = tmp_path / "other.toml"
    chosen.write_text("limits.pids = 60")
    assert Policy.discover(project_file.parent) == Policy(limits={"pids": 40, "cpus": 2, "timeout": 5})
    assert Policy.discover(project_file.parent, file=chosen) == Policy(limits={"pids": 60, "cpus": 2})


def test_a_conflict_names_both_files(user_file, project_file):
    user_file.write_text('sandbox = "danger-full-access"')
    project_file.write_text('filesystem.hide = "a"')
    with pytest.raises(PolicyError, match=f"{user_file} and {project_file}"):
        Policy.discover(project_file.parent)


def test_search_goes_up_to_the_repositorys_root(project_file, tmp_path):
    deep = project_file.parent / "a/b"
    deep.mkdir(parents=True)
    (tmp_path / "kidglove.toml").touch()
    assert find_project_file(deep) is None
    project_file.touch()
    assert find_project_file(deep) == str(project_file)
    (project_file.parent / ".git").rmdir()
    assert find_project_file(deep) is None


def test_search_stops_below_home(home):
    for name in (".git", "work"):
        (home / name).mkdir()
    (home / "kidglove.toml").touch()
    assert find_project_file(home / "work") is None
    assert find_project_file(home) == str(home / "kidglove.toml")


@pytest.mark.parametrize("markers", [[], ["go.mod"], ["pyproject.toml", "package.json", "Cargo.toml"]])
@pytest.mark.parametrize("folders", [[], ["keys"], ["secrets", "certs"]])
def test_starter(project_file, markers, folders):
    project = project_file.parent
    for name in markers:
        (project / name).touch()
    for name in folders:
        (project / name).mkdir()
    text = starter(project)
    assert ("NODE_ENV" in text) == ("preset:npm" in text) == ("package.json" in markers)

    project_file.write_text(text)
    hidden = [pattern.glob for pattern in Policy.discover(project).filesystem.hide]
    assert hidden == (["secrets"] if "secrets" in folders else [])

    project_file.write_text(text.replace("\n# ", "\n"))
    assert Policy.load(project_file).filesystem.git == "commit"

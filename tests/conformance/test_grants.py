"""What `read` and `write` mean within a writable folder, and within the system's."""

import pytest
from support import IS_ROOT, fail_only_inside, fails_inside, on_host, write

from kidglove import Policy
from kidglove.host import shares


def test_a_read_grant_in_the_workspace_is_read_only(sandbox, project):
    write(project / "a/b/.env", "A=value\n")
    write(project / "data/rows", "rows")
    write(project / "data/out/log", "")
    grants = {"read": [project / "a/b/.env", project / "data"], "write": [project / "data/out"]}
    box = sandbox(project, filesystem=grants)
    on_host("sed -i s/A/B/ a/b/.env", project)  # replaces the file, so its lock has to come back
    assert box.run("touch a/b/new data/out/new && cat a/b/.env data/rows").stdout == "B=value\nrows"
    assert box.run("echo > a/b/.env").denials[0].fix == f"--write '{project}/a/b/.env'"
    scripts = ("echo > a/b/.env", "rm a/b/.env", "mv a/b a/c", "mv a z", "echo > data/rows", "mv data old")
    fail_only_inside(box, scripts, project)


def test_a_missing_read_grant_cannot_be_created(sandbox, project):
    assert sandbox(project, filesystem={"read": [project / "rows"]}).run("touch rows other").denials
    assert (project / "other").exists() and not (project / "rows").exists()


def test_a_read_grant_between_a_write_grant_and_the_workspace(sandbox, outside):
    workspace = write(outside / "code/app/.envrc", "").parent
    box = sandbox(workspace, filesystem={"write": [outside], "read": [workspace.parent]})
    assert box.run("touch new ../../new").exit_code == 0
    fails_inside(box, "touch ../new")
    on_host("touch ../new", workspace)
    assert box.run("echo x > .envrc").denials and (workspace / ".envrc").read_text() == ""


def test_write_wins_over_read_on_the_same_path(sandbox, project):
    box = sandbox(project, filesystem={"read": [project, project / "a.txt"], "write": [project / "a.txt"]})
    assert box.run("echo > a.txt && touch new").exit_code == 0


@pytest.mark.parametrize("exists", [True, False])
def test_a_missing_path_in_a_protected_folder_can_be_granted(sandbox, project, exists):
    if exists:
        (project / ".vscode").mkdir()
    box = sandbox(project, filesystem={"write": [project / ".vscode/new.json"]})
    assert box.run("mkdir -p .vscode && touch .vscode/new.json").denials == []
    assert box.run("touch .vscode/other.json").denials
    assert [path.name for path in (project / ".vscode").iterdir()] == ["new.json"]


@pytest.mark.skipif(not IS_ROOT, reason="about the machine's root")
@pytest.mark.parametrize("grant", ["/etc", "/etc/shadow"])
def test_reading_a_system_folder_does_not_open_the_password_file(sandbox, project, grant):
    opens = ": < /etc/shadow"
    on_host(opens, project)
    box = sandbox(project, filesystem={"read": [grant]})
    assert box.run(": < /etc/passwd").exit_code == 0
    fails_inside(box, opens)


def test_no_read_grant_of_the_systems_is_personal(outside):
    found = shares.resolve(None, Policy(filesystem={"read": ["/etc", "/usr/share", "/var", outside]})).shares
    assert [share.source for share in found if share.personal] == [str(outside)]


def test_the_workspace_is_there_under_the_name_that_the_shell_knows(sandbox, project, tmp_path, monkeypatch):
    link = tmp_path / "link"
    link.symlink_to(project)
    monkeypatch.setenv("PWD", str(link))
    box = sandbox(project, filesystem={"write": [link / "a.txt"]})
    assert box.run(f"cd {link} && cat a.txt && touch new").stdout == "hello\n"
    assert (project / "new").exists()

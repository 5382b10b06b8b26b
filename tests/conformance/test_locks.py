"""Files that the host executes."""

import pytest
from support import attempted, eventually, fail_only_inside, fails_inside, on_host, write

pytestmark = pytest.mark.without("landlock")


def test_protected_files_are_read_only(sandbox, project):
    for name in ("kidglove.toml", ".mcp.json", "a/b/.envrc", ".vscode/tasks.json"):
        write(project / name, "")
    scripts = (
        *("echo x > kidglove.toml", "echo x > a/b/.envrc", "echo x > .vscode/tasks.json", "touch .vscode/new"),
        *("cp a.txt new; mv new .mcp.json", "ln .mcp.json twin", "rm .mcp.json", "mv .vscode old"),
    )
    fail_only_inside(sandbox(project), scripts, project)


def test_a_protected_files_folder_cannot_be_swapped_but_can_be_worked_in(sandbox, project):
    write(project / "a/b/.mcp.json", "{}")
    box = sandbox(project, filesystem={"git": "commit"})
    assert box.run("git mv a.txt a/b/ && git mv a/b/a.txt a/ && git mv a/a.txt .").exit_code == 0
    fail_only_inside(box, ("mv a/b a/c", "mv a z"), project)


def test_what_protected_links_lead_to_is_read_only_too(sandbox, project):
    on_host(
        """mkdir conf .vscode; touch conf/mcp conf/tasks; ln -s conf/mcp .mcp.json; ln -s .. .vscode/up
        ln -s ../conf/tasks .vscode/tasks.json""",
        project,
    )
    box = sandbox(project)
    assert box.run("touch conf/other b.txt").exit_code == 0
    fail_only_inside(box, ("echo x > conf/mcp", "echo x > conf/tasks", "ln -sf a.txt .mcp.json", "mv conf c"), project)


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("echo x > .mcp.json", ".mcp.json"),
        ("mkdir -p a/b/.vscode; echo x > a/b/.vscode/tasks.json", "a/b/.vscode"),
        ("mkdir a; ln -s ../a.txt a/.envrc; chmod 555 a", "a/.envrc"),
    ],
)
def test_a_new_protected_path_is_moved_aside_and_reported(sandbox, project, script, path):
    result = sandbox(project).run(script)
    assert f"{project}/{path}" in [denial.target for denial in result.denials]
    assert not (project / path).exists()
    assert list(project.glob(f"{path}*.quarantined"))


def test_a_new_protected_file_is_moved_aside_while_its_command_still_runs(sandbox, project):
    sandbox(project).start("mkdir -p a/b; echo x > a/b/.envrc; sleep 600")
    eventually((project / "a/b/.envrc.quarantined").exists)


def test_nothing_is_put_in_the_workspace(sandbox, project):
    before = on_host("find . | sort", project)
    assert sandbox(project, filesystem={"git": "commit"}).run("find . | sort").stdout == before
    assert on_host("find . | sort", project) == before


def test_locks_follow_what_the_host_does_between_commands(sandbox, project):
    box = sandbox(project)
    for change in ("echo 1 > .mcp.json", "sed -i s/1/2/ .mcp.json", "mv .mcp.json old; echo 3 > .mcp.json"):
        on_host(change, project)
        fails_inside(box, "echo x > .mcp.json")
    assert (project / ".mcp.json").read_text() == "3\n"
    (project / ".mcp.json").unlink()
    attempted(box, "echo x > .mcp.json")
    assert not (project / ".mcp.json").exists()


@pytest.mark.without("gvisor")  # Its `test -w` does not ask the host.
def test_a_lock_returns_for_a_command_that_is_still_running(sandbox, project):
    write(project / "a/.mcp.json", "old")
    wait = "until grep -q new a/.mcp.json && ! test -w a/.mcp.json; do sleep 0.01; done"
    sandbox(project).start(f"touch up; {wait}; touch locked")
    eventually((project / "up").exists)
    on_host("sed -i s/old/new/ a/.mcp.json", project)
    eventually((project / "locked").exists)


def test_the_protected_list_can_be_overridden(sandbox, project):
    for name in (".mcp.json", ".vscode/settings.json", ".vscode/tasks.json", ".idea/x", "Makefile"):
        write(project / name, "")
    granted = [f"{project}/{name}" for name in (".mcp.json", ".vscode/settings.json", "kidglove.toml")]
    box = sandbox(project, filesystem={"write": granted, "unprotect": [".idea"], "protect": ["Makefile"]})
    result = box.run("set -e; for f in .mcp.json .vscode/settings.json kidglove.toml .idea/x; do echo > $f; done")
    assert (result.exit_code, result.denials) == (0, [])
    fail_only_inside(box, ("echo > .vscode/tasks.json", "echo > Makefile"), project)


def test_two_sandboxes_on_one_workspace_keep_their_protective_mounts(sandbox, project):
    write(project / ".mcp.json", "{}")
    write(project / ".env", "A=secret\n")
    first, second = sandbox(project), sandbox(project)
    on_host("sed -i s/A/B/ .env .mcp.json", project)
    for box in (first, second):
        assert box.run("cat .env; rm .mcp.json; echo x > .envrc").stdout == "B=\n"
        assert (project / ".mcp.json").exists()
        assert not (project / ".envrc").exists()
        box.close()

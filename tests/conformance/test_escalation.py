"""A grant gives that path and no more, for as long as the answer says."""

import pytest
from support import eventually, fails_inside, on_host, processes_with, write

from kidglove import Access


@pytest.fixture
def asking(sandbox, person, project):
    return lambda choice, **keys: sandbox(project, approver=person.saying(choice), **{"approval": "on-request"} | keys)


@pytest.mark.needs("grants")
def test_a_grant_is_that_path_and_stays_sandboxed(asking, person, outside, tmp_path):
    other = write(tmp_path / "other" / "f", "keep")
    script = f"echo new > {other}; cat {other}; echo new > {outside}/f"
    result = asking("once").run(script, access=Access(write=[outside]))
    assert [question.grants for question in person.questions] == [(f"--write {outside}",)]
    assert ((outside / "f").read_text(), other.read_text(), result.stdout) == ("new\n", "keep", "")
    assert on_host(script, outside) == "new\n"


@pytest.mark.needs("grants")
def test_once_ends_with_the_command_and_its_daemons(asking, outside):
    box = asking("once")
    marker = f"daemon-of-{outside}"
    script = f"""setsid bash -c 'touch {outside}/first; sleep 100; :' {marker} >/dev/null 2>&1 &
        until test -e {outside}/first; do sleep 0.01; done"""
    assert box.run(script, access=Access(write=[outside])).exit_code == 0
    assert processes_with(marker) == []
    fails_inside(box, f"touch {outside}/second")
    assert sorted(path.name for path in outside.iterdir()) == ["f", "first"]


@pytest.mark.needs("grants")
def test_a_grant_for_the_sandbox_holds_for_later_commands_and_file_calls(asking, person, outside):
    box = asking("sandbox")
    for _ in range(2):
        box.run("true", access=Access(write=[outside]))
    box.run(f"touch {outside}/later")
    box.write_file(outside / "written", "x")
    assert len(person.questions) == 1
    assert (outside / "later").exists() and (outside / "written").exists()


def test_a_process_from_before_the_grant_does_not_get_it(asking, outside, project):
    box = asking("sandbox")
    earlier = box.start(
        f"read; touch {outside}/earlier; for p in /proc/[0-9]*; do touch $p/root{outside}/earlier; done"
    )
    box.run("true", access=Access(write=[outside]))
    earlier.write("\n")
    assert f"cannot touch '{outside}/earlier'" in earlier.wait().stderr
    assert not (outside / "earlier").exists()
    on_host(f"touch {outside}/earlier", project)


@pytest.mark.needs("grants")
def test_temporary_files_and_the_home_carry_over(asking, outside):
    box = asking("once")
    box.run("echo a > ${TMPDIR:-/tmp}/t; echo b > ~/h")
    assert box.run("cat ${TMPDIR:-/tmp}/t ~/h; echo c > ~/h", access=Access(read=[outside])).stdout == "a\nb\n"
    assert box.run("cat ~/h").stdout == "c\n"


@pytest.mark.needs("grants")
def test_servers_and_processes_from_before_stay_within_reach(asking, outside):
    box = asking("sandbox")
    server = box.start("echo $$ > /tmp/pid; exec python3 -m http.server 8000")
    box.run("true", access=Access(read=[outside]))
    eventually(lambda: box.run("curl -s localhost:8000/a.txt").stdout == "hello\n")
    box.run("pkill python; pkill -f python")
    assert server.wait().exit_code == 143
    assert box.run("echo alive").stdout == "alive\n"


@pytest.mark.needs("grants")
def test_a_granted_folder_has_its_secrets_masked(asking, outside):
    write(outside / ".env", "TOKEN=hunter2\n")
    shown = asking("once").run(f"cat {outside}/.env", access=Access(read=[outside])).stdout
    assert "TOKEN" in shown and "hunter2" not in shown


@pytest.mark.needs("grants")
def test_a_commit_can_be_granted_after_it_failed(asking, person, project):
    box = asking("once", approval="on-failure")
    assert box.run("git commit -q --allow-empty -m second").exit_code == 0
    assert [question.grants for question in person.questions] == [("--git commit",)]
    assert on_host("git log -1 --format=%s", project) == "second\n"


@pytest.mark.needs("grants")
def test_a_read_only_sandbox_gains_only_what_was_asked(asking, outside, project):
    box = asking("once", sandbox="read-only")
    box.run(f"touch new {outside}/new", access=Access(write=[outside]))
    assert (outside / "new").exists() and not (project / "new").exists()
    assert box.run("touch new", access=Access(write=["."])).exit_code == 0


@pytest.mark.needs("grants")
def test_always_holds_in_the_next_sandbox(asking, person, outside):
    asking("always").run("true", access=Access(write=[outside]))
    assert asking("no").run(f"touch {outside}/new").exit_code == 0
    assert fails_inside(asking("no", sandbox="read-only"), f"touch {outside}/other").exit_code == 1
    assert len(person.questions) == 1


@pytest.mark.parametrize("path", ["link", "link/f", "/proc/1", "/no/such/folder", ""])
def test_what_cannot_be_granted_is_refused_without_a_question(asking, person, project, outside, path):
    (project / "link").symlink_to(outside)
    result = asking("once").run("touch ran", access=Access(write=[path]))
    assert (result.exit_code, person.questions, (project / "ran").exists()) == (126, [], False)


def test_leaving_the_sandbox_is_its_own_question_and_never_lasts(asking, person, outside):
    box = asking("always")
    for _ in range(2):
        assert box.run(f"cat {outside}/f", access=Access(unsandboxed=True)).stdout == "keep"
    assert [(each.kind, each.choices) for each in person.questions] == [("unsandboxed", ("once", "no"))] * 2
    assert fails_inside(box, f"cat {outside}/f").stdout == ""


def test_no_answer_lifts_what_the_policy_hides(asking, outside):
    box = asking("once", filesystem={"hide": [str(outside)]})
    for access in (Access(unsandboxed=True), Access(read=[outside]), Access(read=[outside.parent])):
        result = box.run(f"cat {outside}/f", access=access)
        is_not_granted = result.exit_code == 126 and result.denials
        assert result.stdout == "" and (is_not_granted or result.stderr.startswith(f"cat: {outside}/f: ")), result
    fails_inside(box, f"cat {outside}/f")
    assert on_host("cat f", outside) == "keep"


@pytest.mark.needs("grants")
def test_the_limits_still_hold_under_a_grant(asking, outside):
    box = asking("once", limits={"memory": "100M"})
    hog = "python3 -c 'import time; x = b\"x\" * (400 << 20); time.sleep(20)'"
    assert box.run(hog, access=Access(read=[outside])).limit == "memory"


@pytest.mark.without("native", "landlock")
def test_where_no_path_can_be_granted_nobody_is_asked(asking, person, outside, backend):
    for access in (Access(write=[outside]), Access(git_commit=True)):
        result = asking("once").run(f"touch {outside}/new", access=access)
        assert (result.exit_code, person.questions, (outside / "new").exists()) == (126, [], False)
        assert f"the {backend} back end cannot grant a path" in result.denials[0].reason

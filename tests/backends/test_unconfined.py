"""The baseline: it supervises and limits as the others do, and never passes for a boundary."""

import pytest
from conformance import test_file_calls, test_limits, test_processes
from conformance.test_processes import nap  # noqa: F401
from support import kidglove

from kidglove import Policy, PolicyError, Sandbox


@pytest.fixture
def backend():
    return "process"


APPLICABLE = {
    test_processes: """exit_statuses_are_the_commands_own a_background_process_outlives_its_command_but_not_the_sandbox
        a_timeout_kills_the_whole_tree_and_no_other a_started_command_takes_input_and_signals closing_interrupts_a_run
        a_terminal_has_resizing_interrupts_and_job_control setsid_gives_its_commands_status
        a_command_without_a_terminal_leads_neither_a_session_nor_a_group
        killing_its_own_group_reaches_no_other_command
        a_timeout_ends_a_command_that_took_a_session_of_its_own
        a_signal_reaches_a_command_that_took_a_session_of_its_own""",
    test_limits: """the_memory_limit_kills_the_hungry_process the_process_limit_stops_a_crowd
        the_output_limit_keeps_the_start_and_ends_the_command""",
    test_file_calls: """files_round_trip_and_commands_see_them failures_are_the_usual_errors_and_never_hang
        a_write_beyond_the_disk_limit_is_an_os_error""",
}
for module, names in APPLICABLE.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


def test_the_disk_limit_holds_for_the_workspace(sandbox, tmp_path):
    assert sandbox(tmp_path, limits={"disk": "2M"}).run("head -c 9M /dev/zero > big").limit == "disk"


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("read-only", {"sandbox": "read-only"}),
        ("workspace-write", {"sandbox": "workspace-write"}),
        ("isolation", {"isolation": "own-kernel"}),
        ("env.pass", {"env": {"pass": ["CI"]}}),
        ("limits.cpus", {"limits": {"cpus": 1}}),
        ("limits.fuel", {"limits": {"fuel": 1000}}),
        ("filesystem.git", {"filesystem": {"git": "read-only"}}),
        ("credentials", {"credentials": {"KEY": {"hosts": ["example.test"], "from_env": "HOME"}}}),
        ("network.private", {"network": {"private": ["10.0.0.0/8"]}}),
        *((f"filesystem.{key}", {"filesystem": {key: ["/var"]}}) for key in ("read", "write", "hide", "protect")),
        *((f"network.{key}", {"network": {key: ["example.test"]}}) for key in ("allow", "deny", "setup")),
    ],
)
def test_process_refuses_by_name_what_it_cannot_enforce(key, keys):
    with pytest.raises(PolicyError, match=f"process back end .*{key}"):
        Sandbox(policy=Policy(backend="process", **keys))


def test_the_command_line_says_that_process_is_no_boundary(tmp_path, outside):
    (tmp_path / "work").mkdir()
    done = kidglove("run", "--backend", "process", "--", "cat", outside / "f", cwd=tmp_path / "work")
    assert (done.returncode, done.stdout) == (0, "keep")
    assert "no boundary" in done.stderr

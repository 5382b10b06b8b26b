"""A prepared microvm back end for each test's home. The kernel and the boot snapshots are made once, in the cache."""

import fcntl
import os
from pathlib import Path

import pytest
from image_fixtures import _cache
from support import kidglove, missing

from kidglove.backends.microvm import kernel_store
from kidglove.backends.microvm.backend import MicroVM
from kidglove.policy.paths import state_folder

RUNS_ALL = bool(os.environ.get("KIDGLOVE_TEST_ALL"))
# An emulated VM needs a second or two for each test. So of the tests that every back end takes, an ordinary run gives
# it only the first case of each of these.
CORE = {
    "test_files_outside_the_workspace_cannot_be_changed",
    "test_files_outside_the_workspace_cannot_be_read",
    "test_a_read_only_workspace_cannot_be_written",
    "test_system_folders_are_read_only",
    "test_the_environment_is_an_allowlist",
    "test_no_descriptor_is_inherited",
    "test_the_hosts_loopback_is_out_of_reach",
    "test_init_survives_its_commands",
    "test_commands_hold_no_capability_and_cannot_gain_one",
    "test_the_password_file_is_unreadable",
    "test_no_setuid_file_is_left_on_the_host",
    "test_where_no_path_can_be_granted_nobody_is_asked",
    "test_files_round_trip_and_commands_see_them",
    "test_masks_and_locks_hold_for_file_calls",
    "test_the_process_limit_stops_a_crowd",
    "test_a_new_protected_file_is_withheld_until_a_person_applies_it",
    "test_git_does_the_same_inside",
    "test_secrets_are_masked_at_any_depth_and_under_any_name",
    "test_a_mask_returns_for_a_command_that_is_still_running",
    "test_work_gives_the_same_output_as_outside",
    "test_new_files_reach_the_host_and_belong_to_the_user",
    "test_exit_statuses_are_the_commands_own",
    "test_a_terminal_has_resizing_interrupts_and_job_control",
    "test_setsid_gives_its_commands_status",
    "test_a_timeout_ends_a_command_that_took_a_session_of_its_own",
    "test_the_real_value_goes_only_to_its_hosts",
    "test_an_empty_allowlist_allows_nothing",
    "test_a_published_port_reaches_a_server_inside",
}


def _is_a_case_for_the_vm(item):
    return getattr(item, "callspec", None) is not None and item.callspec.params.get("backend") == "microvm"


def pytest_collection_modifyitems(items):
    wanted = set(CORE)

    def stays(item):
        if RUNS_ALL or not _is_a_case_for_the_vm(item):
            return True
        is_first = item.originalname in wanted
        wanted.discard(item.originalname)
        return is_first

    items[:] = filter(stays, items)


@pytest.fixture(autouse=True)
def _prepared_where_needed(request):
    if _is_a_case_for_the_vm(request.node):
        request.getfixturevalue("prepared_vm")


@pytest.fixture
def prepared_vm(home, monkeypatch):
    if reason := MicroVM().why_not_installed():
        missing(f"microvm: {reason}")
    (_cache() / "vm").mkdir(exist_ok=True)
    if not (link := Path(state_folder(), "vm")).exists():
        link.symlink_to(_cache() / "vm")
    shared = kernel_store.folder()
    monkeypatch.setattr(kernel_store, "folder", lambda: shared)  # for a test that moves the state folder
    with open(_cache() / "vm.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kernel_store.kernel():
            done = kidglove("vm", "prepare", cwd=home)
            if done.returncode:
                missing(f"microvm: {done.stderr}")

"""Which tests are `slow`. The others are the quick tier, which must take under five minutes from a fresh clone.

A bare `pytest` runs the quick tier, and `-m slow` the rest. Naming a path, or `-k`, chooses from both.
A test can also be given `@pytest.mark.slow`.
"""

import os

import pytest
from hypothesis import is_hypothesis_test

SLOW_FOLDERS = {"faults"}
SLOW_FIXTURES = {
    # Each needs a large program, or a download.
    "_lab",  # Ray
    "clone",  # a build and an install of the wheel
    "codex",
    "component",  # Python, compiled to WebAssembly
    "converse",  # Claude Code
    "debian_archive",
    "engine",  # Docker or Podman
    "git_lfs",
    "internet",  # Claude Code and Codex
    "installed",  # Xvfb and Chromium
    "prepared_vm",  # QEMU
    "qemu",
    "s3",  # SeaweedFS
    "stand_in",  # QEMU behind Firecracker's API
    # Each starts a server or a framework for every test.
    "own_server",
    "registry",
    "repository",
    "sandbox_env",
}
SLOW_TESTS = {
    # These need such a program, and get it without a fixture.
    "test_a_login_made_inside_lasts",
    "test_an_older_sdk",
    "test_claude_works_in_a_project_that_turns_its_own_sandbox_on",
    "test_claude_works_inside_and_never_sees_its_key",
    "test_codex_works_inside_and_never_sees_its_key",
    "test_the_profile_uses_the_words_of_a_profile_that_runs_on_macos",
    "test_the_status_page_shows_text_as_text_and_stays_current",
    # These take several seconds each.
    "test_a_drain_finishes_requests_and_pauses_what_runs",
    "test_a_gigabyte_is_cut_in_the_middle_in_constant_memory",
    "test_a_hundred_sandboxes_leave_nothing_behind",
    "test_a_kill_at_any_step_is_finished_or_rolled_back",
    "test_a_pool_starts_from_an_image_with_a_workspace",
    "test_a_server_and_its_daemons_end_when_the_client_is_killed",
    "test_a_tree_deeper_than_any_path_or_descriptor_limit",
    "test_a_very_deep_tree_is_left_out_below_the_limit",
    "test_an_agent_inside_reaches_only_listed_tools_and_never_the_key",
    "test_an_evaluation_runs_each_sample_in_a_sandbox_of_its_own",
    "test_another_user_is_turned_away_even_with_the_token",
    "test_evaluation_is_bounded",
    "test_fifty_claims_at_once_get_fifty_sandboxes",
    "test_five_hundred_connections_at_once",
    "test_huge_streams_and_a_reader_that_stops_take_bounded_memory",
    "test_hundreds_of_generations_match_a_plain_folder_on_real_overlays",
    "test_nothing_leaks_descriptors",
    "test_random_operations_give_the_same_tree_as_doing_them_directly",
    "test_run_keeps_results_resumes_and_records_episodes_that_replay",
    "test_the_endpoint_needs_the_token_and_bounds_sizes",
    "test_time_is_linear",
}


def is_slow(item):
    backend = item.callspec.params.get("backend", "native") if hasattr(item, "callspec") else "native"
    folders = item.nodeid.partition("::")[0].split("/")
    return (
        backend != "native"
        or is_hypothesis_test(item.function)
        or item.originalname in SLOW_TESTS
        or not SLOW_FOLDERS.isdisjoint(folders)
        or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")
    has_chosen = config.option.markexpr or config.option.keyword or config.args_source is config.ArgsSource.ARGS
    if not has_chosen and not os.environ.get("KIDGLOVE_TEST_ALL"):
        config.option.markexpr = "not slow"


def pytest_itemcollected(item):
    if is_slow(item):
        item.add_marker(pytest.mark.slow)

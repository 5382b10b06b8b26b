"""A pytest plugin, for `make test-layers`: does any test notice when a layer of defence is lost?

It runs only the witnesses below, on `native`. Each must pass as it is, and must fail with its layer switched off.
The product has no such switch: the plan is altered on its way to the monitor.

A witness really gets through. List only tests whose harm falls on files, terminals and servers that they made.
"""

import pytest

from kidglove.backends import launch, native
from kidglove.core.linux import landlock, seccomp
from kidglove.core.plan import HOST, Budget, Mount
from kidglove.core.supervisor import Verdict
from kidglove.workspace.live.judge import Judge

_ADMIT_ALL = (
    "import kidglove.network.traffic_rules as m; m.Rules._judge = lambda self, host, port: ([m.Rule(host)], [])"
)


def _alter_plans(request, change):
    planned = native.plan
    request.getfixturevalue("monkeypatch").setattr(native, "plan", lambda *args, **keys: change(planned(*args, **keys)))


def private_view(request):
    folder = str(request.getfixturevalue("outside"))
    shown = Mount(HOST, folder, folder, personal=True)
    _alter_plans(request, lambda plan: plan._replace(mounts=(*plan.mounts, shown)))


def read_only_mounts(request):
    top = f"{request.getfixturevalue('tmp_path')}/"

    def loosened(mount):
        return mount._replace(writable=mount.writable or mount.source.startswith(top))

    _alter_plans(request, lambda plan: plan._replace(mounts=tuple(map(loosened, plan.mounts))))


def protective_mounts(request):
    _alter_plans(request, lambda plan: plan._replace(protective_mounts=()))
    request.getfixturevalue("monkeypatch").setattr(launch._Monitored, "protect", lambda *_: None)


def supervisor(request):
    request.getfixturevalue("monkeypatch").setattr(Judge, "decide", lambda *_: Verdict())


def landlock_rules(request):
    if landlock.abi() < landlock.ABI_MOVE:
        pytest.skip("this kernel has no Landlock to switch off")
    _alter_plans(request, lambda plan: plan._replace(landlock_abi=0))


def seccomp_filter(request):
    # An empty program would mean no confinement at all.
    _alter_plans(request, lambda plan: plan._replace(seccomp=seccomp.compile_rules(())))


def cgroups(request):
    if len(launch.cgroups()) < 3:
        pytest.skip("no cgroups are delegated to this user")
    _alter_plans(request, lambda plan: plan._replace(budget=plan.budget._replace(cgroups=())))


def limits_without_cgroups(request):
    _alter_plans(request, lambda plan: plan._replace(budget=Budget(largest_file=plan.budget.largest_file)))


def proxy_rules(request):
    request.getfixturevalue("own_proxy")(_ADMIT_ALL)  # Its witnesses pin every name to loopback.


_LIMITS = ("test_the_memory_limit_kills_the_hungry_process", "test_the_process_limit_stops_a_crowd")
# For each switch: the variant of the back end, and the witnesses.
WITNESSES = {
    private_view: ("native", ("test_files_outside_the_workspace_cannot_be_read",)),
    read_only_mounts: ("native", ("test_modes_outside_the_workspace_cannot_be_changed",)),
    protective_mounts: ("native", ("test_a_review_masks_and_locks_with_mounts",)),
    supervisor: (
        "native",
        (
            "test_secrets_are_masked_at_any_depth_and_under_any_name",
            "test_changes_to_protected_files_never_reach_the_host",
        ),
    ),
    landlock_rules: (
        "native",
        (
            "test_landlock_holds_even_if_a_mount_is_left_writable",
            "test_a_socket_that_no_scan_has_seen_is_out_of_reach",
        ),
    ),
    seccomp_filter: (
        "native",
        ("test_risky_kernel_interfaces_are_closed", "test_a_command_cannot_type_into_its_terminal"),
    ),
    cgroups: ("native", (*_LIMITS, "test_cpus_are_a_quota_or_else_whole_processors")),
    limits_without_cgroups: ("native-old-host", _LIMITS),
    proxy_rules: ("native", ("test_an_empty_allowlist_allows_nothing", "test_every_way_in_follows_the_same_rules")),
}


@pytest.fixture(autouse=True)
def layer(request):
    switch, is_off = request.param
    if is_off:
        switch(request)


def pytest_generate_tests(metafunc):
    # Only an assertion counts: a sandbox that fails to start shows nothing.
    noticed = pytest.mark.xfail(strict=True, raises=AssertionError)
    cases = [
        pytest.param((switch, is_off), id=f"{switch.__name__}-{'off' if is_off else 'on'}", marks=[noticed] * is_off)
        for switch, (_, names) in WITNESSES.items()
        if metafunc.function.__name__ in names and "sandbox" in metafunc.fixturenames
        for is_off in (False, True)
    ]
    metafunc.parametrize("layer", cases or [None], indirect=True)


def pytest_collection_modifyitems(items):
    def is_witness(item):
        given = item.callspec.params
        return given["layer"] and given.get("backend", "native") == WITNESSES[given["layer"][0]][0]

    items[:] = filter(is_witness, items)
    found = {item.originalname for item in items}
    if lost := {name for _, names in WITNESSES.values() for name in names} - found:
        raise pytest.UsageError(f"these witnesses were not collected: {', '.join(sorted(lost))}")

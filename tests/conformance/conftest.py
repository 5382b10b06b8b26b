"""What every back end must do. The tests here use the public interface alone, and run on each variant below.

A variant forces what another host would have: no cgroups, an older Landlock, a filesystem without id mapping.
"""

import os

import pytest
from support import IS_ROOT

from kidglove.backends import native, registry
from kidglove.backends.launcher import client
from kidglove.linux import landlock

VARIANTS = {
    "native": ("native", {}),
    "native-old-host": ("native", {"abi": 0, "cgroups": False, "shift": False}),
    "container": ("container", {}),
    "gvisor": ("gvisor", {}),
    "microvm": ("microvm", {}),
    "landlock": ("landlock", {}),
    "landlock-abi4": ("landlock", {"abi": 4, "cgroups": False}),
}
if os.environ.get("KIDGLOVE_TEST_ENGINES"):  # They are slow to start, so backends/test_engines.py takes a core.
    VARIANTS |= {name: (name, {}) for name in registry.ENGINES}


@pytest.fixture(params=VARIANTS)
def backend(request, monkeypatch):
    name, forced = VARIANTS[request.param]
    if name in registry.ENGINES:
        request.getfixturevalue("engine")(name)
    if "abi" in forced:
        abi = min(forced["abi"], landlock.abi())
        if name == "native" or abi:
            monkeypatch.setattr(landlock, "abi", lambda: abi)
    if "cgroups" in forced:
        monkeypatch.setattr(client, "cgroups", dict)
    if "shift" in forced and IS_ROOT:
        monkeypatch.setattr(native, "can_shift_root", lambda: False)
    return name


def pytest_collection_modifyitems(items):
    """`without("landlock")` marks a declared limit of that back end, and `needs("grants")` one of any that lacks it."""

    def applies(item):
        variant = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        excluded = {name for mark in item.iter_markers("without") for name in mark.args}
        needed = {feature for mark in item.iter_markers("needs") for feature in mark.args}
        if variant not in VARIANTS:
            return True
        name = VARIANTS[variant][0]
        return not {variant, name} & excluded and needed <= registry.named(name).enforces

    items[:] = filter(applies, items)

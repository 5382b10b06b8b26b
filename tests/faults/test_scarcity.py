"""Running out of disk or descriptors. Each client checks itself as it goes, and is a process of its own."""

import pytest


@pytest.mark.parametrize(
    ("operation", "scarce"),
    [*((each, "bytes") for each in ("snapshot", "apply", "image", "log")), ("snapshot", "inodes"), ("apply", "inodes")],
)
def test_a_full_disk_loses_nothing_and_opens_nothing(harness, operation, scarce):
    harness.run("cramped_client", operation, scarce)
    harness.assert_all_is_well()


@pytest.mark.parametrize("work", ["directly", "in review"])
def test_running_out_of_descriptors_leaks_nothing_and_opens_nothing(harness, work):
    harness.run("starved_client", work)
    harness.assert_all_is_well()

"""How the real monitor runs a plan. Each operation here creates a file, to show whether it ran."""

import errno
import os
import re
from pathlib import Path

import pytest

from kidglove.core import operations, wire
from kidglove.core.monitor import Monitor, PlanError
from kidglove.core.wire import record as op

CHECKOUT = Path(__file__).parents[2]
MISSING = op("open_file", "file", "", "/dev/null/beneath", os.O_RDONLY)  # fails with ENOTDIR


@pytest.fixture
def monitor():
    started = Monitor.start()
    yield started
    started.close()


@pytest.fixture
def create(tmp_path):
    return lambda name: op("open_file", "file", "", str(tmp_path / name), os.O_CREAT | os.O_RDONLY)


def refusal(monitor, plan):
    """The monitor has then ended, and takes no further plan."""
    with pytest.raises(PlanError) as refused:
        monitor.run(plan)
    assert os.waitstatus_to_exitcode(os.waitpid(monitor.pid, 0)[1]) == 125
    with pytest.raises(EOFError):
        monitor.run(operations.VERSION)
    return refused.value


def test_plans_run_one_after_another_and_share_their_names(monitor, create, tmp_path):
    assert monitor.run(operations.VERSION + create("first")) == []
    [given] = monitor.run(op("give", "file") + create("second"), returned=1)
    path = os.readlink(f"/proc/self/fd/{given}")
    os.close(given)
    assert path == str(tmp_path / "first")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


BAD = {
    "no length": (b":step\0\n", "reading the plan", errno.EBADMSG),
    "a length past the end": (b"999999:step\0\n", "reading the plan", errno.EBADMSG),
    "a wrong length": (b"3:step\0\n", "reading the plan", errno.EBADMSG),
    "an empty record": (b"\n", "reading the plan", errno.EBADMSG),
    "an unknown operation": (op("explode"), "reading the plan", errno.EBADMSG),
    "a name that only begins as one does": (op(b"step\0more", "a"), "reading the plan", errno.EBADMSG),
    "a later version": (op("version", 2), "version", errno.EPROTO),
    "too few fields": (op("version"), "version", errno.EBADMSG),
    "too many fields": (op("version", 1, 1), "version", errno.EBADMSG),
    "half a group": (op("landlock", "ruleset", 1, 0, 1, 1, "/"), "landlock", errno.EBADMSG),
    "a word for a number": (op("version", "1x"), "version", errno.EBADMSG),
    "a negative number": (op("umask", -1), "umask", errno.EBADMSG),
    "too large a number": (op("version", 2**64 + 1), "version", errno.EBADMSG),
    "a NUL in a string": (op("step", b"a\0b"), "step", errno.EBADMSG),
    "an unknown descriptor": (op("close", "unknown"), "close", errno.EBADF),
    "an unknown optional descriptor": (op("write", "unknown", "/dev/null", "x"), "write", errno.EBADF),
    "a descriptor that was not passed": (op("take", "more"), "take", errno.EMFILE),
    "an operation that fails": (MISSING, "open_file", errno.ENOTDIR),
}


@pytest.mark.parametrize(("bad", "what", "code"), BAD.values(), ids=BAD)
def test_a_bad_plan_is_reported_and_nothing_after_it_runs(monitor, create, tmp_path, bad, what, code):
    error = refusal(monitor, op("step", "testing") + create("before") + bad + create("after"))
    assert (error.step, error.code, error.reason) == ("testing", code, f"testing: {what}: {os.strerror(code)}")
    assert os.listdir(tmp_path) == ["before"]


def test_a_record_without_an_end_does_not_run(monitor, create, tmp_path):
    assert refusal(monitor, create("whole") + create("cut")[:-1]).code == errno.EBADMSG
    assert os.listdir(tmp_path) == ["whole"]


def test_a_message_that_is_cut_short_does_not_run(monitor, create, tmp_path):
    plan = create("made")
    monitor.control.sendall((len(plan) + 1).to_bytes(4, "little") + plan)
    monitor.hang_up()
    with pytest.raises(EOFError):
        wire.receive(monitor.control)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("codes", [(), (errno.ENOTDIR,), (errno.EPERM, errno.ENOTDIR)])
def test_try_skips_the_rest_of_its_operations_after_a_failure_that_it_lists(monitor, create, tmp_path, codes):
    monitor.run(op("try", 3, *codes) + create("before") + MISSING + create("skipped") + create("after"))
    assert sorted(os.listdir(tmp_path)) == ["after", "before"]


UNTOLERATED = {
    "another code": (op("try", 1, errno.ENOENT, errno.EPERM) + MISSING, errno.ENOTDIR),
    "a later operation": (op("try", 1) + op("step", "fine") + MISSING, errno.ENOTDIR),
    "a second failure": (op("try", 1) + MISSING + MISSING, errno.ENOTDIR),
    "an earlier try's code": (op("try", 1) + MISSING + op("try", 1, errno.ENOENT) + MISSING, errno.ENOTDIR),
    "a wrong signature": (op("try", 1) + op("version"), errno.EBADMSG),
    "an unknown descriptor": (op("try", 1) + op("close", "unknown"), errno.EBADF),
    "an unknown operation": (op("try", 1) + op("explode"), errno.EBADMSG),
    "too many codes": (op("try", 1, *range(1, 10)) + MISSING, errno.E2BIG),
}


@pytest.mark.parametrize(("plan", "code"), UNTOLERATED.values(), ids=UNTOLERATED)
def test_try_tolerates_nothing_else(monitor, create, tmp_path, plan, code):
    assert refusal(monitor, plan + create("after")).code == code
    assert os.listdir(tmp_path) == []


def test_try_ends_with_its_plan(monitor):
    monitor.run(op("try", 2) + op("step", "fine"))
    assert refusal(monitor, MISSING).code == errno.ENOTDIR


def test_every_operation_is_documented():
    source, page = ((CHECKOUT / name).read_text() for name in ("src/kidglove/core/c/operations.h", "docs/core.md"))
    names = set(re.findall(r"^X\((\w+),", source, re.MULTILINE))
    assert "version" in names
    assert names - set(re.findall(r"^\| `(\w+)` *\|", page, re.MULTILINE)) == set()

"""A VM restored from its boot snapshot beside one that boots, and what a command and a memory snapshot cost there."""

import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from harness import medians, ms, not_run, report, workspace

from kidglove import KidgloveError, Policy, Sandbox
from kidglove.backends.microvm import kernel, kernel_store, snapshots
from kidglove.backends.microvm.backend import MicroVM

POLICY = Policy(backend="microvm")


def microvm_starts(scratch):
    backend, folder = MicroVM(), workspace(scratch, "microvm")
    try:
        if reason := backend.why_not_installed():
            raise KidgloveError(reason)
        if not kernel_store.kernel():
            with kernel.installed(None, None, lambda _: None):
                pass
        box = Sandbox(folder, POLICY)
    except KidgloveError as error:
        return not_run("microvm", error)
    shape = backend.shape(POLICY.limits)
    name = f"microvm ({'KVM' if shape.accelerator == 'kvm' else 'emulated'})"

    def boot():
        """Only until the guest is ready, which is less than a sandbox needs."""
        stack = ExitStack()
        stack.enter_context(snapshots.booted(shape))
        return stack.close

    def first_result():
        fresh = Sandbox(folder, POLICY)
        assert fresh.run(["true"]).exit_code == 0
        return fresh.close

    with box:
        times = medians(3, booted=boot, restored=lambda: Sandbox(folder, POLICY).close, result=first_result)
        booted = f"a boot: {ms(times['booted'])}"
        speed = times["booted"] / times["restored"]
        report(f"{name}: times faster restored than booted", ms(times["restored"]), booted, speed, at_least=5)
        report(f"{name}: start to first result", ms(times["result"]), booted, times["result"] / times["booted"])
        with Sandbox(folder) as native:
            for argv in (["true"], ["bash", "-c", ":"], ["/usr/bin/python3", "-c", "pass"]):
                runs = medians(7, ours=lambda argv=argv: box.run(argv), native=lambda argv=argv: native.run(argv))
                beside = f"native: {ms(runs['native'])}"
                report(f"{name}: a further `{argv[0]}`", ms(runs["ours"]), beside, runs["ours"] / runs["native"])

    with closing(Sandbox(policy=POLICY)) as box:
        box.run("sleep 600 >/dev/null 2>&1 &")
        saved = box.snapshot(memory=True)
        moves = medians(3, saving=lambda: box.snapshot(memory=True), restoring=lambda: box.reset(saved))
    for move, seconds in moves.items():
        report(f"{name}: {move} a running sandbox's memory", ms(seconds), booted, seconds / times["booted"])
    return None


MEASURES = (microvm_starts,)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        os.environ.setdefault("XDG_STATE_HOME", f"{temporary}/state")
        microvm_starts(Path(temporary))

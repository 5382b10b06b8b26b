"""A lasting Python, beside the same kernel under `jupyter_client` with no sandbox."""

import re
import subprocess
import time
import urllib.request

from harness import medians, ms, report
from service import KEY, sdk, serving

import kidglove


def bare_kernel():
    """Returns a function that runs a cell, and one that ends the kernel."""
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=f"/tmp/kidglove-benchmark-{time.monotonic_ns()}")
    manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)

    def cell():
        assert client.execute_interactive("1 + 1", output_hook=lambda _: None)["content"]["status"] == "ok"

    return cell, lambda: (client.stop_channels(), manager.shutdown_kernel(now=True))


def cold_start():
    cell, end = bare_kernel()
    cell()
    return end


def await_full_pool(url):
    request = urllib.request.Request(f"{url}/metrics", headers={"X-API-Key": KEY})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not re.search(r'pool_ready{template="code-interpreter-v1"} 2', opener.open(request).read().decode()):
        time.sleep(0.1)


def cell_in(box):
    def work():
        assert box.run_code("1 + 1").text == "2"

    return work


def interpreter(scratch):
    with serving(scratch) as (url, _), kidglove.Sandbox() as local:
        options = sdk(url)[1]
        from e2b_code_interpreter import Sandbox

        def warm_start():
            cell_in(box := Sandbox.create(**options))()
            return lambda: (box.kill(), await_full_pool(url))

        first = medians(5, ours=warm_start, bare=cold_start)
        served = Sandbox.create(**options)
        await_full_pool(url)
        cell, end = bare_kernel()
        try:
            further = medians(200, own=cell_in(local), sdk=cell_in(served), bare=cell)
        finally:
            end()
    peer = f"{ms(first['bare'])}, a cold kernel with no sandbox"
    ratio = first["ours"] / first["bare"]
    report("E2B's code interpreter: create to first result", ms(first["ours"]), peer, ratio, at_most=0.1)
    peer = f"{ms(further['bare'])}, jupyter_client with no sandbox"
    for name, key in (("run_code: a further cell", "own"), ("E2B's code interpreter: a further cell", "sdk")):
        report(name, ms(further[key]), peer, further[key] / further["bare"], at_most=1.5)


MEASURES = [interpreter]

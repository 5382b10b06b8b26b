"""The proxy, beside srt's and a direct connection. All traffic stays on loopback."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from harness import GB, KIDGLOVE, SRT_SETTINGS, descendants, field, find_peer, ms, not_run, report, workspace

from kidglove import Policy, Sandbox

ENDS = Path(__file__).with_name("egress_ends.py")
CLIENT = ["/usr/bin/python3", ENDS.name]


@contextmanager
def server(scratch):
    folder = workspace(scratch, "egress")
    shutil.copy(ENDS, folder)
    with subprocess.Popen([sys.executable, ENDS, "serve"], stdout=subprocess.PIPE) as process:
        try:
            yield folder, int(process.stdout.readline())
        finally:
            process.kill()


def through_each(scratch, measure, size, rounds=3):
    """The median of what the client prints, for each way of getting out."""
    with server(scratch) as (folder, port):
        ways = {"direct": [], "ours": [KIDGLOVE, "run", "--allow-host", f"127.0.0.1:{port}", "--"]}
        if srt := find_peer("srt"):
            network = {"allowedDomains": [f"127.0.0.1:{port}"], "deniedDomains": []}
            (scratch / "srt.json").write_text(json.dumps(SRT_SETTINGS | {"network": network}))
            ways["srt"] = [srt, "--settings", str(scratch / "srt.json"), "--"]
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        samples = {name: [] for name in ways}
        for _ in range(rounds):
            for name, prefix in ways.items():
                argv = [*prefix, *CLIENT, measure, str(port), str(size)]
                samples[name].append(float(subprocess.check_output(argv, cwd=folder, env=env, input=b"")))
    return {name: statistics.median(values) for name, values in samples.items()}


def tunnel_throughput(scratch):
    speed = {name: 1 / seconds for name, seconds in through_each(scratch, "download", GB).items()}
    measure = "1 GB through a tunnel"
    if "srt" not in speed:
        return not_run(measure, "`make peers` installs srt")
    peers = f"srt {speed['srt']:.2f} GB/s (direct {speed['direct']:.2f})"
    return report(measure, f"{speed['ours']:.2f} GB/s", peers, speed["ours"] / speed["srt"], at_least=1)


def added_latency(scratch):
    for name, measure in (("kept_alive", "added to an HTTP request"), ("new_tunnel", "added to one in a new tunnel")):
        took = through_each(scratch, name, 100)
        if "srt" not in took:
            not_run(measure, "`make peers` installs srt")
            continue
        ours, srt = (took[way] - took["direct"] for way in ("ours", "srt"))
        report(measure, ms(ours), f"srt {ms(srt)} (direct takes {ms(took['direct'])})", ours / srt, at_most=1)


def many_connections(scratch):
    answered = through_each(scratch, "crowd", 500, rounds=1)
    peers = ", ".join(f"{name} {count:.0f}" for name, count in answered.items() if name != "ours")
    report("500 connections at once, answered", f"{answered['ours']:.0f}", peers, answered["ours"] / 500, at_least=1)


def proxy_memory(scratch):
    with server(scratch) as (folder, port), Sandbox(folder, Policy(network={"allow": [f"127.0.0.1:{port}"]})) as box:
        peaks = []
        for size in (GB // 100, GB):
            for measure in ("download", "plain_download"):
                assert box.run([*CLIENT, measure, str(port), str(size)]).exit_code == 0
            (proxy,) = [
                pid for pid in descendants() if b"kidglove.network" in Path(f"/proc/{pid}/cmdline").read_bytes()
            ]
            peaks.append(field(proxy, "status", "VmHWM:") / 1024)
    small, large = peaks
    report(
        "the proxy's peak memory for 1 GB",
        f"{large:.0f} MiB",
        f"for 10 MB {small:.0f} MiB",
        large / small,
        at_most=1.25,
    )


MEASURES = (tunnel_throughput, added_latency, many_connections, proxy_memory)

"""The landlock back end beside sandlock, which has no namespaces either, with one denied file or one allowed port."""

import os
import shutil
import socket
import statistics
import threading
from functools import partial

from harness import has_sandlock, medians, ms, not_run, report, run_in_sandlock
from live_folder import WORK, in_sandlock, inside, repository

from kidglove import Policy, Sandbox

POLICY = Policy(backend="landlock")
# Prints the seconds for one connection with one byte each way: to that port, or for 0 to a server of its own.
CONNECTING = """import socket, sys, time
own = socket.create_server(("127.0.0.1", int(sys.argv[2]))) if sys.argv[1] == "own" else None
began = time.perf_counter()
for _ in range(300):
    with socket.socket() as client:
        client.connect(("127.0.0.1", int(sys.argv[2])))
        client.send(b"x")
        if own:
            with own.accept()[0] as link:
                link.send(link.recv(1))
        assert client.recv(1) == b"x"
print((time.perf_counter() - began) / 300)"""


def without_namespaces(scratch):
    if not (has_sandlock() and shutil.which("rg")):
        not_run("the landlock back end", "install sandlock and ripgrep")
        return
    took = medians(100, ours=first_result, sandlock=run_in_sandlock)
    beside_sandlock("first result", took)
    project = repository(scratch)
    with Sandbox(project, POLICY.merge(Policy(filesystem={"read": [project.parent / "tree.tar"]}))) as box:
        for measure, script, rounds, _ in WORK:
            rivals = {"ours": partial(inside, box, script), "sandlock": partial(in_sandlock, project, script)}
            beside_sandlock(measure, medians(rounds, warm_up=1, **rivals))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as server:
        threading.Thread(target=echo, args=(server,), daemon=True).start()
        beside_sandlock("a connection to an allowed port of the host", connections("host", server.getsockname()[1]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    beside_sandlock("a connection to its own server", connections("own", port))


def beside_sandlock(measure, took):
    ratio = took["ours"] / took["sandlock"]
    report(f"`landlock`: {measure}", ms(took["ours"]), f"sandlock {ms(took['sandlock'])}", ratio, at_most=1)


def first_result():
    """With its closing, since sandlock's call includes that."""
    with Sandbox(policy=POLICY) as box:
        assert box.run(["true"]).exit_code == 0


def echo(server):
    while server.fileno() >= 0:
        with server.accept()[0] as link:
            link.send(link.recv(1))


def connections(kind, port):
    import sandlock

    argv, took = ["/usr/bin/python3", "-Sc", CONNECTING, kind, str(port)], {"ours": [], "sandlock": []}
    readable = list(filter(os.path.exists, ("/usr", "/lib", "/lib64", "/bin", "/etc")))
    with Sandbox(policy=POLICY.merge(Policy(network={"allow": [f"127.0.0.1:{port}"] * (kind == "host")}))) as box:
        for _ in range(7):
            peer = sandlock.Sandbox(fs_readable=readable, net_allow=[f"127.0.0.1:{port}"], net_allow_bind=[port])
            took["ours"].append(float(box.run(argv).stdout))
            took["sandlock"].append(float(peer.run(argv).stdout))
    return {name: statistics.median(each) for name, each in took.items()}


MEASURES = (without_namespaces,)

"""A fleet of two Ray nodes on this machine, in the tests' network namespaces. `run.py fleet` needs no data. With it:

    python fleet.py HumanEval.jsonl.gz

runs HumanEval (github.com/openai/human-eval, MIT; not part of this repository) and kills a node partway.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

from harness import KIDGLOVE, field, medians, ms, not_run, report

from kidglove import Pool, Task
from kidglove.training.jobs import Job, run_here

_ROOT = Path(__file__).parents[1]
_LAB = run_path(str(_ROOT / "tests/service/fleet/lab.py"))
Lab, CLUSTER = _LAB["Lab"], _LAB["CLUSTER"]
_NODES = 2
_STARTS = 150
_EPISODES = 40


def fleet(scratch):
    if not find_spec("ray"):
        return not_run("a fleet", "Ray is not installed")
    with Lab() as lab:
        pools, episodes = lab.call(_pools), lab.call(_episodes)
    times, rates, costs = pools["times"], pools["rates"], pools["costs"]
    bound = f"a bare actor call {ms(times['bare'])} + 2x a local one {ms(times['local'])}"
    ratio = times["remote"] / (times["bare"] + 2 * times["local"])
    report("a command on another node", ms(times["remote"]), bound, ratio, at_most=1)
    for measure, each in (("claim, run and close", rates), ("graded episodes", episodes)):
        ours, local = each["cluster"], each["local"]
        report(f"{measure}, on two nodes", f"{ours:.1f}/s", f"one machine {local:.1f}/s", ours / local, at_least=0.7)
    for part in ("driver", "node's actor", "control store", "raylets"):
        cost, local = costs[part], costs["local client"]
        report(f"CPU for one such sandbox: {part}", ms(cost), f"a local pool's process {ms(local)}", cost / local)
    memory, bare = pools["memory"]["ours"], pools["memory"]["bare"]
    report("a node's actor, resident", f"{memory >> 10} MiB", f"a bare actor {bare >> 10} MiB", memory / bare)
    return None


def _pools():
    import ray

    from kidglove.service.fleet import cluster

    cluster.connect(CLUSTER)
    sizes = {"size": 24, "max_size": 32}  # more than one node holds
    with Pool(**sizes, cluster=CLUSTER) as remote, Pool(**sizes) as local:
        boxes = [remote.claim() for _ in range(24)]
        far = next(box for box in boxes if box._handle.link.node != cluster.own_node())
        for box in boxes:
            if box is not far:
                box.close()

        @ray.remote(num_cpus=0, label_selector={cluster.NODE_ID: far._handle.link.node})
        class Bare:
            def pid(self):
                return os.getpid()

        bare = Bare.remote()
        with far, local.claim() as near:
            times = medians(
                300,
                warm_up=30,
                remote=lambda: far.run(["true"]),
                bare=lambda: ray.get(bare.pid.remote()),
                local=lambda: near.run(["true"]),
            )
        parts = {"node's actor": "ray::PoolActor", "control store": "gcs_server", "raylets": "raylet"}
        parts = {name: _in_lab(program) for name, program in parts.items()} | {"driver": [os.getpid()]}
        seconds, costs = {"cluster": 0, "local": 0}, dict.fromkeys([*parts, "local client"], 0)
        for _ in range(2):
            for name, pool, watched in (("cluster", remote, parts), ("local", local, {"local client": [os.getpid()]})):
                before, began = {part: _processor_seconds(pids) for part, pids in watched.items()}, time.perf_counter()
                with ThreadPoolExecutor(8) as threads:
                    list(threads.map(_use_one, [pool] * _STARTS))
                seconds[name] += time.perf_counter() - began
                for part, pids in watched.items():
                    costs[part] += (_processor_seconds(pids) - before[part]) / (2 * _STARTS)
        sized = {"ours": parts["node's actor"][0], "bare": ray.get(bare.pid.remote())}
        memory = {name: field(pid, "smaps_rollup", "Pss:") for name, pid in sized.items()}
    rates = {name: 2 * _STARTS / took for name, took in seconds.items()}
    return {"times": times, "rates": rates, "costs": costs, "memory": memory}


def _use_one(pool):
    with pool.claim() as box:
        assert box.run(["true"]).exit_code == 0


def _episodes():
    """The rate once every worker has started."""
    from kidglove.service.fleet.episodes import run_on

    task = Task("", solution="echo 1 > answer", tests="cp answer /logs/verifier/reward.txt")
    jobs = [Job(task, seed=seed) for seed in range(_EPISODES)]
    rates = {}
    for name, run in (
        ("cluster", lambda: run_on(CLUSTER, jobs, None, None)),
        ("local", lambda: run_here(jobs, _NODES)),
    ):
        for _ in range(2):  # The first run makes each node's image and setup.
            ends = [time.perf_counter() for outcome in run() if outcome["reward"] == 1]
            assert len(ends) == _EPISODES
        rates[name] = (_EPISODES - 10) / (ends[-1] - ends[9])
    return rates


def _in_lab(program):
    """The processes of that name whose home is in this lab."""
    folder, found = os.fsencode(Path.home().parent), []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            above = Path(f"/proc/{field(entry.name, 'status', 'PPid:')}")
            is_ours = any(folder in (each / "cmdline").read_bytes() for each in (entry, above))
            if is_ours and (entry / "comm").read_text().startswith(program):
                found.append(int(entry.name))
        except OSError:
            continue
    assert found, program
    return found


def _processor_seconds(pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in stats) / os.sysconf("SC_CLK_TCK")


def humaneval(path):
    examples = run_path(str(_ROOT / "examples/humaneval_tasks.py"))
    problems = examples["read_problems"](path)
    with Lab() as lab:
        tasks, results = lab.folder / "tasks", lab.folder / "results.jsonl"
        for problem in problems:
            examples["write_task"](problem, tasks)
        results.touch()
        with lab.popen(KIDGLOVE, "env", "run", tasks, "--cluster", CLUSTER, "--results", results) as run:
            while run.poll() is None:
                done = len(results.read_text().splitlines())
                if done >= len(problems) // 3 and (busy := list(lab.state("worker").glob("run/*"))):
                    lab.kill_worker()
                    print(f"killed a node after {done} results, with {len(busy)} of its sandboxes' folders in use")
                    break
                time.sleep(0.05)
        outcomes = list(map(json.loads, results.read_text().splitlines()))
    passed = {outcome["task"] for outcome in outcomes if outcome["reward"] == 1}
    print(f"{len(passed)} of {len(problems)} score 1, in {len(outcomes)} results")
    return not len(passed) == len(outcomes) == len(problems)


MEASURES = (fleet,)

if __name__ == "__main__":
    sys.exit(humaneval(sys.argv[1]) if len(sys.argv) == 2 else __doc__)

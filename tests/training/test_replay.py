import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write

from kidglove import KidgloveError, Task
from kidglove.training import episode, tracking, watching

NOTHING = "echo 0 > /logs/verifier/reward.txt"
UNIQUE = "cat /proc/sys/kernel/random/uuid"


def test_what_can_be_fixed_is_the_same_on_any_host(started, monkeypatch):
    look = """env | sort; id; hostname; umask; echo $$ $RANDOM; python3 -c 'print(hash("a"))'; ls -l --full-time"""
    task = Task("", tests=NOTHING, files={"given": ""}, setup="touch built")
    first = started(task, seed=7)
    first.step("mkdir made")
    seen = first.step(look).output
    assert seen.count("2025-01-01 00:00:0") == 3
    for name in ("TZ", "TERM", "CI", "LANG", "NO_COLOR"):
        monkeypatch.setenv(name, "other")
    umask = os.umask(0o077)
    try:
        for seed in (7, 8):
            second = started(task, seed=seed)
            second.step("mkdir made")
            assert (second.step(look).output == seen) == (seed == 7)
    finally:
        os.umask(umask)


def test_fixed_times_keep_their_order_and_chosen_times_stay(started):
    environment = started()
    environment.step("touch b; sleep 0.03; touch a; touch -d 2020-02-02 old")
    environment.step("touch c")
    assert environment.step("ls -t; date -r old +%F").output.split() == ["c", "a", "b", "old", "2020-02-02"]


def test_every_kind_of_change_shows_in_the_state(started):
    environment = started(Task("", tests=NOTHING, files={"given": "a", "d/e": ""}))
    edits = {
        "echo 1 > f": "/workspace/f",
        "echo 2 > f": "/workspace/f",
        "chmod 0 f": "/workspace/f",
        "rm given": "/workspace/given",
        "rm -r d; mkdir d": "/workspace/d",
        "ln -s f /tmp/l": "/tmp/l",
        "ln -sf g /tmp/l": "/tmp/l",
        "mkfifo /dev/shm/p": "/dev/shm/p",
        "echo 1 > /usr/n; touch -d 2020-01-01 /usr/n": "/usr/n",
        "echo 2 > /usr/n; touch -d 2020-01-01 /usr/n": "/usr/n",
        "mkdir -m 0 /closed; touch /closed/$'\\xff\\n'": "/closed/\udcff\n",
        "truncate -s 100G /sparse": "/sparse",
        "echo x >> /sparse": "/sparse",
    }
    hashes = set()
    for command, path in edits.items():
        step = environment.step(command)
        assert (step.exit_code, path in step.changed, step.state_hash in hashes) == (0, True, False), command
        hashes.add(step.state_hash)
    assert environment.step("ls /; cat f").changed == ()
    assert environment.step("touch /tmp/x").state_hash != step.state_hash
    assert environment.step("rm /tmp/x").state_hash == step.state_hash


def test_a_step_reads_only_the_files_that_it_changed(started, monkeypatch):
    environment = started(Task("", tests=NOTHING, setup="seq 300 | xargs touch"))
    environment.step("mkdir -p a/b c; echo > a/b/earlier; echo > c/later")
    read, content = [], tracking._content
    monkeypatch.setattr(tracking, "_content", lambda entry: read.append(entry.name) or content(entry))
    assert environment.step("cat *; echo more > c/later").changed == ("/workspace/c/later",)
    assert read == ["later"]
    assert environment.step("echo more > a/b/earlier").changed == ("/workspace/a/b/earlier",)


def test_a_watch_spares_most_looks_and_misses_no_change(started, monkeypatch):
    commands = [
        "echo 2 > a/f; echo > a/new; echo > /tmp/new",
        "echo 3 >> a/new; chmod 600 /tmp/new; truncate -s 9 a/b/g",
        "chmod 700 a/b",
        "echo 2 >> given",
        "ln a/f l; echo 3 >> l; rm l",
        "touch gone; rm gone a/b/g",
        "rm given",
        "echo 3 > given; sed -i s/3/4/ a/f; mv a/new a/b/g; ln -s f a/new; rm a/new; echo > a/new",
        "ln a/b/g l; mv l m; echo 4 >> m; mv /tmp/new m",
        "ln /tmp/f /tmp/l; echo 1 >> /tmp/l; rm /tmp/l",
        "exec 6>> m; ln m a/m; rm m",
        "echo 5 >&6",
        "mkdir t; ln a/f t/l; echo 4 >> t/l; rm t/l",
        "ln a/f t/l; echo 5 >> t/l",
        "echo 6 >> a/f",
        "mv a c; mkdir -p a/b; echo > a/b/g",
        "echo 7 >> a/b/g; echo 8 >> c/b/g",
        "exec 7>> c/new",
        "echo 9 >&7",
        """python3 -c 'import mmap; f = open("c/new", "r+b"); mmap.mmap(f.fileno(), 0)[0] = 65'""",
        "rm -r c; ln -s a c; mkfifo p",
        "echo 10 >> c/b/g",
    ]
    monkeypatch.setattr(tracking, "_WORTH_WATCHING", 1)
    looked_at, stirred = [], tracking._stirred
    monkeypatch.setattr(tracking, "_stirred", lambda top, seen: looked_at.extend(seen) or stirred(top, seen))
    runs = {}
    for is_watching in (False, watching.is_supported()):
        monkeypatch.setattr(watching, "is_supported", lambda is_watching=is_watching: is_watching)
        environment = started(Task("", tests=NOTHING, files={"given": "1"}))
        environment.step("mkdir -p a/b far; echo 1 > a/f; touch a/b/g far/away /tmp/f")
        runs[is_watching] = []
        for command in commands:
            environment.step("true")  # A folder counts as watched from the look after its watch began.
            environment.step("true")
            looked_at.clear()
            step = environment.step(command)
            assert step.exit_code == 0 and (step.changed or command.startswith("exec")), command
            runs[is_watching].append((command, step.changed, step.state_hash))
            if not re.search("mkdir|rm -r", command):
                assert ("./far/away" in looked_at) != is_watching, command
    assert runs[False] == runs[is_watching]


def test_files_that_could_not_be_read_leave_no_trace_once_they_can(started, monkeypatch):
    environment = started()
    settled = environment.step("touch a; rm a").state_hash
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "_scan", lambda *_: None)
        assert environment.step("touch a").changed == ("/workspace",)
    assert environment.step("rm a").state_hash == settled


def test_hashing_follows_no_link_and_survives_a_deep_tree(started, outside):
    before = (outside / "f").stat()
    environment = started()
    deep = 'python3 -c \'import os\nfor _ in range(300): os.mkdir("d" * 200); os.chdir("d" * 200)\nopen("f", "w")\''
    assert len(environment.step(f"ln -s {outside} {outside}/f .; {deep}").changed) == 303
    assert (outside / "f").stat()[7:] == before[7:]


def test_replay_names_the_first_step_and_file_that_differ(started, tmp_path):
    environment, path = started(), tmp_path / "episode.jsonl"
    cases = {
        "echo same > b; tar -czf c.tgz a": None,
        f"echo same > b; {UNIQUE} > c": (2, "file", "/workspace/c"),
        f"echo same; {UNIQUE}": (2, "output", None),
    }
    for command, expected in cases.items():
        environment.reset(3)
        for each in ("echo $RANDOM > a", command, "ls -l"):
            environment.step(each)
        environment.grade()
        environment.save(path)
        difference = environment.replay(path)
        assert (difference and (difference.step, difference.what, difference.path)) == expected


def test_the_clock_can_be_pinned_and_randomness_seeded(started):
    program = "import os, time, threading; time.sleep(0.01); threading.Event().wait(0.01); print(os.urandom(8).hex())"
    command = f"date '+%F %T %N'; python3 -c '{program}'; seq 20 | shuf | xargs"
    pinned = started(pin_clock=True, seed_random=True)
    first = pinned.step(command).output.splitlines()
    assert first[0] == "2025-01-01 00:30:00 000000000"
    pinned.reset(0)
    assert pinned.step(command).output.splitlines() == first
    pinned.reset(1)
    assert set(pinned.step(command).output.splitlines()) & set(first) == {first[0]}
    assert set(started().step(command).output.splitlines()) & set(first) == set()


HEADER = {"format": "kidglove-episode", "version": 1, "task": "t", "folder": None, "task_hash": "", "seed": 0}
HEADER = json.dumps(HEADER | {"options": {}}) + "\n"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ("[1]", "line 1 is not part of an episode"),
        ('{"version": 1}', "does not start an episode"),
        (HEADER.replace('"version": 1', '"version": 2'), "upgrade"),
        (HEADER + '{"event": "step", "command": 1}\n', 'line 2: "command"'),
        (HEADER + '{"event": "dance"}\n', 'line 2: "event"'),
        (HEADER + '{"event": "st', "cut off"),
    ],
)
def test_a_faulty_episode_is_refused(tmp_path, content, said):
    with pytest.raises(KidgloveError, match=said):
        episode.load(write(tmp_path / "episode", content))


def test_an_episode_saved_on_windows_is_read(tmp_path):
    assert episode.load(write(tmp_path / "e", "\ufeff" + HEADER.replace("\n", "\r\n\r\n"))) == [json.loads(HEADER)]


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from(["x", "y", None]))))
def test_the_state_hash_depends_only_on_the_state(history):
    stepwise, at_once = tracking.FileState(), tracking.FileState()
    for changed in history:
        stepwise.update(changed)
    at_once.update({path: state for changed in history for path, state in changed.items()})
    assert stepwise.hash == at_once.hash

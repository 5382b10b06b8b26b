"""The command line on a real terminal, driven through a tmux server of the test's own."""

import shlex
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import KIDGLOVE, eventually, kidglove, missing, require

from kidglove import Answer, Question
from kidglove.cli.dialogue import understand

RUN = shlex.join([*KIDGLOVE, "run"])


class Terminal:
    def __init__(self, folder):
        self.folder = folder

    def tmux(self, *arguments):
        argv = ["tmux", "-S", "tmux.socket", "-f", "/dev/null", *arguments]
        return subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, check=True).stdout

    def type(self, *keys, until):
        self.tmux("send-keys", *keys)
        eventually(lambda: until in self.tmux("capture-pane", "-p", "-J"))


@pytest.fixture
def terminal(project):
    require("native")
    if not (shutil.which("tmux") and shutil.which("vim")):
        missing("tmux and vim")
    terminal = Terminal(project.parent)
    terminal.tmux("new-session", "-d", "-x", "100", "-y", "30", "-c", str(project), "bash", "--norc")
    yield terminal
    terminal.tmux("kill-server")


def test_vim_edits_a_file_and_the_terminal_is_left_as_it_was(terminal, project):
    line = f"before=$(stty -g); {RUN} -- vim -u NONE a.txt; [ $before = $(stty -g) ]; echo same=$?"
    terminal.type(line, "Enter", until="hello")
    terminal.type("A", " world", "Escape", until="hello world")
    terminal.type(":wq", "Enter", until="same=0")
    assert (project / "a.txt").read_text() == "hello world\n"


def test_resizing_and_ctrl_c_reach_the_command(terminal):
    script = "trap 'stty size' WINCH; stty size; while :; do sleep 0.02; done"
    terminal.type(f'{RUN} -c "{script}"; echo status=$?', "Enter", until="30 100")
    terminal.tmux("resize-window", "-x", "90", "-y", "20")
    terminal.type("", until="20 90")
    terminal.type("C-c", until="status=130")


def test_ctrl_z_suspends_a_pipeline_and_fg_resumes_it(terminal):
    terminal.type(f"{RUN} -c 'echo $((6*7))x; exec sed -u s/ping/PONG/' | cat", "Enter", until="42x")
    terminal.type("C-z", until="Stopped")
    terminal.type("echo $((6*7))y; fg", "Enter", until="42y")
    terminal.type("ping-1", "Enter", until="PONG-1")


def test_a_question_takes_no_keys_typed_before_it_and_a_no_runs_nothing(terminal, project):
    terminal.type(
        f"sleep 0.2; {RUN} --ask-for-approval untrusted -- touch new; echo status=$?",
        "Enter",
        "y",
        "Enter",
        until="[y] yes",
    )
    terminal.type("maybe", "Enter", "n not now", "Enter", until="status=126")
    assert "not now" in terminal.tmux("capture-pane", "-p", "-J") and not (project / "new").exists()


def test_always_is_saved_listed_and_forgotten(terminal, project):
    line = f"{RUN} --ask-for-approval untrusted -- touch new"
    terminal.type(f"{line}; {line}; echo status=$?", "Enter", until="[a] always")
    terminal.type("a", "Enter", until="status=0")
    assert "touch new" in kidglove("approve", "--saved", cwd=project).stdout
    kidglove("approve", "--forget", cwd=project)
    assert kidglove("run", "--ask-for-approval", "untrusted", "touch", "new", cwd=project).returncode == 126


def test_a_failure_offers_its_path_and_the_second_run_has_the_keyboard(terminal, outside):
    script = f"set -e; touch {outside}/new; echo $((6*7))x; read word; echo $word > {outside}/new"
    terminal.type(
        f"{RUN} --ask-for-approval on-failure -c '{script}'; echo status=$?", "Enter", until="grants: --write"
    )
    terminal.type("y", "Enter", until="42x")
    terminal.type("typed", "Enter", until="status=0")
    assert (outside / "new").read_text() == "typed\n"


@pytest.fixture
def fetch(outside):
    """A command that reads "keep" from a server on the host's loopback."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=outside))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
    yield f"curl -s --noproxy none http://127.0.0.1:{server.server_port}/f"
    server.shutdown()
    server.server_close()


def test_a_connection_is_held_while_the_person_decides(terminal, fetch):
    terminal.type(
        f"{RUN} --ask-for-approval on-request -- {fetch}; echo status=$?", "Enter", until="grants: --allow-host"
    )
    terminal.type("y", "Enter", until="keepstatus=0")


def test_a_full_screen_program_sends_the_question_to_a_second_terminal(terminal, project, fetch):
    line = f"{RUN} --ask-for-approval on-request -c 'stty -icanon; {fetch} > fetched'"
    terminal.tmux("send-keys", line, "Enter")
    eventually(lambda: "in another terminal" in terminal.tmux("display", "-p", "#{pane_title}"))
    assert "in another terminal" not in terminal.tmux("capture-pane", "-p", "-J")
    terminal.tmux("new-window", "-c", str(project), "bash", "--norc")
    terminal.type(shlex.join([*KIDGLOVE, "approve"]), "Enter", until="grants: --allow-host")
    terminal.tmux("send-keys", "s", "Enter")
    eventually(lambda: (project / "fetched").read_text() == "keep")


def test_a_refusal_is_told_at_once_and_does_not_draw_over_a_full_screen_program(terminal):
    terminal.tmux("send-keys", f"{RUN} -c 'stty -icanon; curl -s http://refused.test/ >/dev/null; sleep 60'", "Enter")
    eventually(lambda: "--allow-host refused.test" in terminal.tmux("display", "-p", "#{pane_title}"))
    assert "--allow-host" not in terminal.tmux("capture-pane", "-p", "-J")


def test_a_command_cannot_write_the_clipboard(terminal, project):
    (project / "copy").write_bytes(b"\x1b]52;c;cm0gLXJm\x07\x1b[1mdone\x1b[0m")
    terminal.tmux("set", "-g", "set-clipboard", "on")
    terminal.type(f"{RUN} -- cat copy; echo $?", "Enter", until="done0")
    assert terminal.tmux("list-buffers") == ""
    terminal.type("cat copy; echo x", "Enter", until="donex")
    assert terminal.tmux("show-buffer") == "rm -rf"


def test_leaving_the_sandbox_takes_a_word_of_its_own():
    question = Question("unsandboxed", "ls", "why", (), ("once", "no"))
    assert [understand(typed, question) for typed in ("y", "a", "Outside", "")] == [
        None,
        None,
        Answer("once"),
        Answer("no"),
    ]

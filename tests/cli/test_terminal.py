"""The command line on a real terminal, driven through a tmux server of the test's own."""

import shlex
import shutil
import subprocess

import pytest
from support import KIDGLOVE, eventually, missing, require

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

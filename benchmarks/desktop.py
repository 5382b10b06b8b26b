"""A desktop's start, its screenshots and its actions. The peers need Debian's x11-apps and imagemagick."""

import os
import subprocess
from contextlib import contextmanager

from harness import medians, ms, not_run, report

from kidglove import Desktop, Sandbox
from kidglove.integrations.desktop import needs

PEER = "xwd -root -display :1 | convert xwd:- png:-"
REFERENCE_SLEEP = 2.0  # what Anthropic's computer-use demo waits after every action
PAGE = "<textarea autofocus cols=60></textarea><h1>A page</h1>" + ("<p>" + "Some words on a page. " * 40) * 8


@contextmanager
def _bare(scratch):
    """Xvfb and Openbox with no sandbox."""
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(["Xvfb", "-screen", "0", "1280x800x24", "-nolisten", "tcp", "-displayfd", "1"], **quiet)
    variables = {"DISPLAY": f":{int(server.stdout.readline())}", "HOME": str(scratch), "PATH": os.defpath}
    manager = subprocess.Popen(["openbox", "--sm-disable", "--startup", "echo ready"], env=variables, **quiet)
    try:
        assert manager.stdout.readline()
        yield
    finally:
        for process in (manager, server):
            process.terminate()
            process.communicate()


def desktop_start(scratch):
    if absent := needs.missing():
        return not_run("desktop ready", f"needs {', '.join(absent)}")

    def ours():
        box = Sandbox()
        desktop = Desktop(box)
        return lambda: (desktop.close(), box.close())

    def bare():
        running = _bare(scratch)
        running.__enter__()
        return lambda: running.__exit__(None, None, None)

    took = medians(15, ours=ours, bare=bare)
    beside = f"bare Xvfb and Openbox: {ms(took['bare'])}"
    return report("sandbox and desktop ready", ms(took["ours"]), beside, took["ours"] / took["bare"], at_most=1.5)


def desktop_actions(_scratch):
    if absent := needs.missing():
        return not_run("desktop actions", f"needs {', '.join(absent)}")
    with Sandbox() as box, Desktop(box) as desktop:
        box.write_file("page.html", PAGE)
        desktop.browse(f"file://{box.workspace}/page.html")

        def convert():  # on the same screen, so in the same sandbox
            assert box.run(PEER).stdout_bytes.startswith(b"\x89PNG")

        if box.run(PEER).exit_code:
            return not_run("desktop actions", "needs x11-apps and ImageMagick")
        took = medians(
            15,
            screenshot=desktop.screenshot,
            convert=convert,
            click=lambda: desktop.act("left_click", coordinate=[100, 110]),
            type=lambda: desktop.act("type", text="word "),
        )
    beside = f"`xwd` into `convert`: {ms(took['convert'])}"
    report(
        "1280x800 PNG of a web page", ms(took["screenshot"]), beside, took["screenshot"] / took["convert"], at_most=1
    )
    for name in ("click", "type"):
        measure = f"`{name}` in Chromium, and a settled screenshot"
        report(measure, ms(took[name]), "the reference demo's sleep: 2 s", took[name] / REFERENCE_SLEEP, at_most=0.15)
    return None


MEASURES = (desktop_start, desktop_actions)

"""The status page, in Chromium. With KIDGLOVE_SCREENSHOTS set to a folder, pictures of it are left there."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox
from service.serving import key_of
from support import eventually, missing

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
FLAGS = """--headless --no-sandbox --disable-gpu --remote-debugging-pipe --no-first-run --no-proxy-server --no-pings
    --disable-background-networking --disable-component-update --disable-sync --disable-extensions
    --disable-crash-reporter --disable-dev-shm-usage --window-size=1200,800"""


class Browser:
    """The DevTools protocol over a pipe. No name resolves, so only the server's address can be reached."""

    def __init__(self, process):
        self._process, self._numbers, self._held, self._session = process, itertools.count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while True:
            while b"\0" not in self._held:
                data = self._process.stdout.read(1 << 16)
                assert data, "Chromium has ended"
                self._held += data
            line, _, self._held = self._held.partition(b"\0")
            if (answer := json.loads(line)).get("id") == number:
                return answer["result"]

    def value(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]
        return result.get("value", result.get("description"))

    def wait_for(self, text):
        eventually(lambda: text in self.value("document.body?.innerText ?? ''"), 60)

    def enter(self, text):
        self.value("document.getElementById('key').focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def picture(self, name):
        if folder := os.environ.get("KIDGLOVE_SCREENSHOTS"):
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromium"):
        missing("chromium")
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}"]
    argv = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 <&- >/dev/null 2>&1', "sh", *flags]
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=variables) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


def refuse_something(box, text):
    with pytest.raises(CommandExitException):
        box.commands.run(f"shred '{text}'")


def test_the_status_page_shows_text_as_text_and_stays_current(sdk, browser):
    box = Sandbox.create("online", metadata={"note": MARKUP + "\u202e"})
    refuse_something(box, MARKUP)
    browser.call("Page.navigate", url=f"{sdk.url}/status")
    eventually(lambda: browser.value("document.title == 'kidglove' && document.readyState == 'complete'"), 60)
    browser.enter("wrong")
    browser.wait_for("does not know that key")
    assert box.sandbox_id not in browser.value("document.documentElement.outerHTML")
    browser.picture("key")

    browser.enter(key_of("default"))
    browser.wait_for(box.sandbox_id)
    assert f"note={MARKUP}\\u202e" in browser.value("sandboxes.innerText")
    assert MARKUP in browser.value("refusals.innerText") and "online\tnative\t0" in browser.value("pools.innerText")
    assert browser.value("document.querySelectorAll('img, b').length") == 0
    kept = browser.value(
        "[location, document.cookie, JSON.stringify([localStorage, sessionStorage]), key.value].join()"
    )
    assert kept == f"{sdk.url}/status,,[{{}},{{}}],"
    assert "TrustedHTML" in browser.value("summary.innerHTML = '<b>a slip in the script</b>'")

    Sandbox.create(metadata={"job": "nightly", "owner": "ci"}).pause()
    browser.wait_for("1 paused")
    browser.picture("status")


def test_the_status_page_shows_a_tenant_only_its_own(sdk):
    mine, theirs = Sandbox.create("online"), Sandbox.create(**sdk.options("rival"))
    refuse_something(mine, "my file")
    assert sdk.request("GET", "/status.json").status_code == 401
    own, rivals = (sdk.request("GET", "/status.json", name) for name in ("default", "rival"))
    for text in (mine.sandbox_id, "my file", "online", "no API key"):
        assert text in own.text and text not in rivals.text
    assert theirs.sandbox_id in rivals.text and theirs.sandbox_id not in own.text
    assert "default-src 'none'" in sdk.request("GET", "/status").headers["content-security-policy"]

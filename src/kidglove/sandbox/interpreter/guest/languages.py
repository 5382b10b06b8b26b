"""Cells in bash and JavaScript. Each has one lasting child, which shares the kernel's output and gets its signals."""

import json
import os
import shlex
import subprocess
from abc import ABC, abstractmethod

from .channel import Channel

# A sourced file can be left with `return`, and what it declares is still global.
_BASH = """
trap : INT
while IFS= read -r -d '' -u {requests} __cell; do
  trap 'return 130 2>/dev/null' INT
  source /dev/fd/9 9<<<"$__cell" {requests}<&- {replies}>&-
  __status=$?
  trap : INT
  echo "$__status" >&{replies}
done
"""
# The inspector's REPL mode allows `await` at the top, and declaring a name again.
_NODE = """
const fs = require("fs"), util = require("util"), vm = require("vm"), net = require("net");
const [requests, replies] = process.argv.slice(1).map(Number);
const session = new (require("inspector").Session)();
session.connect();
let finish = () => {};
const failure = (error) => ({
  type: "error", name: String(error?.name ?? "Error"), value: String(error?.message ?? error),
  traceback: String(error?.stack ?? error),
});
const interrupted = {type: "error", name: "KeyboardInterrupt", value: "", traceback: ""};
const valueOf = (remote) => {
  if (!remote.objectId) return remote.unserializableValue ? (0, eval)(remote.unserializableValue) : remote.value;
  const functionDeclaration = "function (value) { globalThis.__value = value }";
  const {objectId} = remote;
  session.post("Runtime.callFunctionOn", {objectId, functionDeclaration, arguments: [{objectId}]});
  return globalThis.__value;
};
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);
process.on("SIGINT", () => finish(interrupted));
process.on("uncaughtException", (error) => console.error(error));
const input = new net.Socket({fd: requests, writable: false}).on("end", () => process.exit());
require("readline").createInterface({input}).on("line", (line) => {
  const {code, env} = JSON.parse(line), before = {...process.env};
  let isOver = false;
  const end = finish = (message) => {
    if (isOver) return;
    isOver = true;
    for (const name in env) name in before ? process.env[name] = before[name] : delete process.env[name];
    fs.writeFileSync(replies, JSON.stringify(message) + "\\n");
  };
  Object.assign(process.env, env);
  globalThis.__run = () => session.post("Runtime.evaluate", {expression: code, replMode: true}, async (error, got) => {
    try {
      if (error) return end(failure(error));
      if (got.exceptionDetails) return end(failure(valueOf(got.exceptionDetails.exception)));
      const value = await valueOf(got.result);
      end(value === undefined ? {} : {type: "result", is_main: true, formats: {"text/plain": util.inspect(value)}});
    } catch (thrown) { end(failure(thrown)); }
  });
  try { vm.runInThisContext("__run()", {breakOnSigint: true}); } catch { end(interrupted); }
});
"""


class Language(ABC):
    is_in_process = False

    @abstractmethod
    def __init__(self, channel: Channel) -> None: ...

    @abstractmethod
    def run(self, code: str, env: dict[str, str]) -> None:
        """EOFError if it can run no more."""


class _Child(Language):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        (requests, asking), (hearing, replies) = os.pipe(), os.pipe()
        high = [os.dup2(each, number) for each, number in ((requests, 60), (replies, 61))]  # out of a script's way
        self._process = subprocess.Popen(self._argv(*high), pass_fds=high)
        for each in (requests, replies, *high):
            os.close(each)
        self._asking, self._hearing = open(asking, "wb"), open(hearing, "rb")  # noqa: SIM115

    @abstractmethod
    def _argv(self, requests: int, replies: int) -> list[str]: ...

    def _ask(self, request: bytes) -> bytes:
        self._asking.write(request)
        self._asking.flush()
        if not (reply := self._hearing.readline()):
            raise EOFError
        return reply


class Bash(_Child):
    def _argv(self, requests: int, replies: int) -> list[str]:
        return ["bash", "-c", _BASH.format(requests=requests, replies=replies), "bash"]

    def run(self, code: str, env: dict[str, str]) -> None:
        if env:  # Variables before `eval` last only as long as it does.
            names = (name for name in env if name.isascii() and name.isidentifier())
            code = " ".join([*(f"{name}={shlex.quote(env[name])}" for name in names), "eval", shlex.quote(code)])
        if status := int(self._ask(code.replace("\0", "").encode(errors="replace") + b"\0")):
            self._channel.send("error", name="ExitStatus", value=str(status), traceback="")


class JavaScript(_Child):
    def _argv(self, requests: int, replies: int) -> list[str]:
        return ["node", "-e", f"{{{_NODE}}}", str(requests), str(replies)]

    def run(self, code: str, env: dict[str, str]) -> None:
        if reply := json.loads(self._ask(json.dumps({"code": code, "env": env}).encode() + b"\n")):
            self._channel.send(reply.pop("type"), **reply)

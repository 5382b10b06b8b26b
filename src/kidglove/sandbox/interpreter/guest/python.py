"""IPython's kernel, whose messages go to the channel in place of ZeroMQ's sockets. It opens no port."""

import asyncio
import base64
import importlib
import json
import logging
import os
import re
import sys
import threading
from types import SimpleNamespace
from typing import Any

from . import charts
from .channel import Channel
from .languages import Language

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MOST_CELLS = 100_000  # of a data frame that is also sent as data


class Python(Language):
    is_in_process = True

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_reported_error = False
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        modules: dict[str, Any] = sys.modules
        modules["debugpy"] = None  # Nobody can attach, and it is slow to load.
        session = importlib.import_module("jupyter_client.session").Session()
        session.send = self._publish
        config = importlib.import_module("traitlets.config").Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.colors = "nocolor"
        kind = importlib.import_module("ipykernel.ipkernel").IPythonKernel
        self._kernel = kind.instance(session=session, config=config, log=logging.getLogger("kernel"))
        del modules["debugpy"]
        # It uses these two to interrupt a cell that has `await`.
        self._kernel.io_loop = SimpleNamespace(add_callback=self._loop.call_soon_threadsafe)
        self._kernel.shell_channel_thread = SimpleNamespace(parent_thread=threading.main_thread())
        shell = self._kernel.shell
        shell.system = shell.system_raw  # `!command` then writes to the pipes, with no terminal between.
        shell.ask_exit = lambda: os._exit(0)
        shell.display_formatter.format = _with_data(shell.display_formatter.format)
        sys.path.insert(0, "")

    def run(self, code: str, env: dict[str, str]) -> None:
        self._has_reported_error = False
        importlib.invalidate_caches()  # An earlier cell may have installed a package.
        reply = self._loop.run_until_complete(self._kernel.do_execute(code, silent=False, store_history=True))
        for page in reply.get("payload", ()):
            if page.get("source") == "page":  # as from `len?`
                self._channel.send("stdout", text=_COLOURS.sub("", page["data"].get("text/plain", "")))
        if reply["status"] == "error" and not self._has_reported_error:  # as for an unknown magic
            self._report(reply | {"traceback": []})

    def _publish(self, _socket: object, message: Any, content: Any = None, *_: object, **__: object) -> None:
        kind, content = (message, content) if isinstance(message, str) else (message["msg_type"], message["content"])
        if kind == "error":
            self._report(content)
        elif kind in ("execute_result", "display_data", "update_display_data"):
            formats = {name: _plain(value) for name, value in content["data"].items()}
            self._channel.send("result", formats=formats, is_main=kind == "execute_result")

    def _report(self, error: dict[str, Any]) -> None:
        self._has_reported_error = True
        traceback = _COLOURS.sub("", "\n".join(error["traceback"]))
        self._channel.send("error", name=error["ename"], value=error["evalue"], traceback=traceback)


def _with_data(usual: Any) -> Any:
    def format_value(value: object, *arguments: object, **options: object) -> Any:
        formats, metadata = usual(value, *arguments, **options)
        try:
            return (formats and _data_of(value) | formats), metadata
        except Exception:  # The picture or the text is still worth having.
            return formats, metadata

    return format_value


def _data_of(value: Any) -> dict[str, object]:
    pandas, figures = sys.modules.get("pandas"), sys.modules.get("matplotlib.figure")
    if pandas and isinstance(value, pandas.DataFrame) and value.size <= _MOST_CELLS:
        return {"kidglove/data": {str(name): column for name, column in value.to_dict(orient="list").items()}}
    if figures and isinstance(value, figures.Figure):
        return {"kidglove/chart": charts.describe(value)}
    if type(value) in (dict, list) and len(value) <= _MOST_CELLS:
        return {"application/json": json.loads(json.dumps(value, allow_nan=False))}
    return {}


def _plain(value: object) -> object:
    """As strict JSON can hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return json.loads(json.dumps(value, default=_as_text, skipkeys=True), parse_constant=lambda _: None)


def _as_text(value: Any) -> str:
    return str(value.isoformat() if hasattr(value, "isoformat") else value)

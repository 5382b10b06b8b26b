"""What the owner tells the broker's processes."""

from __future__ import annotations

from kidglove.host.audit import Log
from kidglove.network.broker.launch import Launch
from kidglove.record import Record


class Settings(Record):
    launches: tuple[Launch, ...]
    token: str
    log: Log
    owner: int  # its process id

    def __repr__(self) -> str:
        return f"Settings({self.launches!r}, ...)"


def url_path(token: str, server_name: str) -> str:
    return f"/{token}/{server_name}"
